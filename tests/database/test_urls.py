"""Database URL options, on servers that the test suite starts."""

import subprocess
from pathlib import Path

import pytest

from tests import servers
from tests.support import require_installed
from treegen import OptionError
from treegen.database.engines.base import EngineError
from treegen.database.engines.factory import connect_engine
from treegen.database.url import DatabaseUrl


def is_tls_enabled(url):
    with connect_engine(url) as engine:
        return bool(engine.run_query("SHOW SESSION STATUS LIKE 'Ssl_cipher'")["Value"][0])


def get_server_ca_path(url):
    return Path(url.rpartition("=")[2]).parent / "data" / "ca.pem"


def test_tls_is_off_only_when_disabled(mysql):
    assert is_tls_enabled(f"{mysql}&ssl_disabled=false")
    assert not is_tls_enabled(f"{mysql}&ssl_disabled=true")


def test_certificate_authority_is_verified(mysql, tmp_path):
    require_installed(servers.find_executable("openssl"), "OpenSSL")
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=other", "-keyout", "key", "-out", "ca"]
    subprocess.run(["openssl", *request], cwd=tmp_path, check=True, capture_output=True)
    server_ca = f"ssl_ca={get_server_ca_path(mysql)}"
    other_ca = f"ssl_ca={tmp_path / 'ca'}"
    assert is_tls_enabled(f"{mysql}&{server_ca}")
    assert is_tls_enabled(f"{mysql}&{other_ca}&ssl_verify_cert=false")
    for options in (other_ca, "ssl_verify_cert=true", f"{server_ca}&ssl_verify_identity=true"):
        with pytest.raises(EngineError, match="certificate verify failed"):
            connect_engine(f"{mysql}&{options}")


def test_boolean_and_integer_options_are_parsed(mysql):
    from pymysql.constants import CLIENT

    with connect_engine(f"{mysql}&local_infile=0&connect_timeout=10") as engine:
        assert not engine.connection.client_flag & CLIENT.LOCAL_FILES
        assert engine.connection.connect_timeout == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("sslmode=require", "no option 'sslmode'"),
        ("ssl_disabled=maybe", "ssl_disabled takes true or false"),
        ("connect_timeout=soon", "connect_timeout takes a positive integer"),
        ("ssl_ca=", "ssl_ca takes a non-empty value"),
        ("local_infile=0&local_infile=1", "local_infile twice"),
        ("ssl_disabled=true&ssl_verify_cert=true", "needs TLS"),
    ],
)
def test_invalid_option_is_rejected(mysql, options, message):
    with pytest.raises(OptionError, match=message):
        connect_engine(f"{mysql}&{options}")


@pytest.mark.parametrize("password", ["s3cr3t?x", "12?s3cr3t", "12#s3cr3t", "s3cr3t/x", "s3cr3t[x"])
def test_ambiguous_url_error_omits_password(password):
    with pytest.raises(OptionError, match="ambiguous") as raised:
        DatabaseUrl.parse(f"mysql://me:{password}@localhost/scratch").to_mysql_arguments()
    assert "s3cr3t" not in str(raised.value)
