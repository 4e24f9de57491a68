"""Class labels and categories as enum members, for languages in which a misspelt name should not compile."""

from typing import NamedTuple

from treegen.codegen import escaping
from treegen.model.schema import Feature

MAX_ENUM_CATEGORIES = 500  # An input with more stays text. Java builds all of an enum's members in one method.
UNSEEN_NAME = "unseen"
MISSING_NAME = "missing"


class EnumMember(NamedTuple):
    identifier: str  # PascalCase
    constant: str  # UPPER_SNAKE_CASE
    literal: str


class CategoryMember(NamedTuple):
    identifier: str  # PascalCase
    constant: str  # UPPER_SNAKE_CASE
    global_constant: str  # The same after the input's name, and unique in the file, for C.
    literals: list[str]  # The category, and its other spellings.


class CategoryEnum(NamedTuple):
    name: str  # PascalCase
    members: list[CategoryMember]  # By category code.
    unseen: CategoryMember
    missing: CategoryMember


def has_enum(feature: Feature) -> bool:
    return feature.kind == "category" and len(feature.categories) <= MAX_ENUM_CATEGORIES


def build_label_enum(names: list[str], literals: list[str]) -> list[EnumMember]:
    identifiers = escaping.make_identifiers(names, ["Self"], "pascal", prefix="class")  # Self is a keyword in Rust.
    constants = escaping.make_identifiers(names, [], "snake", prefix="class")
    return list(map(EnumMember, identifiers, map(str.upper, constants), literals, strict=True))


def build_category_enum(
    feature: Feature, input_name: str, type_name: str, literals: list[list[str]], used_constants: set[str]
) -> CategoryEnum:
    """`literals` has the spellings of each category. `used_constants` collects the file's global constants."""
    names = [UNSEEN_NAME, MISSING_NAME, *map(str, feature.categories)]
    identifiers = escaping.make_identifiers(names, ["Self"], "pascal", prefix="value")
    constants = escaping.make_identifiers(names, [], "snake", prefix="value")
    unseen, missing, *members = (
        CategoryMember(
            identifier,
            constant.upper(),
            escaping.reserve_unique_name(f"{input_name}_{constant}", used_constants).upper(),
            spellings,
        )
        for identifier, constant, spellings in zip(identifiers, constants, [[], [], *literals], strict=True)
    )
    return CategoryEnum(type_name, members, unseen, missing)
