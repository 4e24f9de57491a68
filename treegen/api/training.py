"""The public function that trains a model."""

from typing import Any, Unpack

from treegen.api.keywords import TrainKeywords
from treegen.api.model import Model
from treegen.training.trainer import TrainRequest, open_training_source, train_model


def train(
    data: Any = None,
    target: Any = None,
    *,
    db: str | None = None,
    table: str | None = None,
    **options: Unpack[TrainKeywords],
) -> Model:
    """Train a model on a path, a table in memory, a Spark DataFrame, or the `table` of the database at the URL `db`.

    `target` names a column, or holds one value for each row. The options are those of the command line, with
    underscores: `algorithm`, `max_depth` and so on.
    """
    request = TrainRequest.from_keywords(target, options)
    with open_training_source(data, db, table, request.options) as relation:
        return Model(train_model(data, relation, request).model)
