"""Temporary PostgreSQL, MySQL, MariaDB, Trino and Spark servers for the tests and benchmarks."""

import glob
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

PASSWORD = "s3cr3t/p@ss"


def find_executable(name):
    directories = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *directories]))


@contextmanager
def _create_server_directory():
    """Yield a temporary directory and subprocess options. The servers refuse root, so root runs them as `nobody`."""
    user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="treegen-") as directory:
        if user:
            shutil.chown(directory, user)
        yield directory, {"user": user, "cwd": directory, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@contextmanager
def run_postgres():
    """Yield the URL of a server that listens only on a Unix socket and requires a password."""
    with _create_server_directory() as (directory, process_options):
        with open(f"{directory}/password", "w") as file:
            file.write(PASSWORD)
        data_arguments = ["-D", f"{directory}/data"]
        account_arguments = ["-U", "owner", "-A", "scram-sha-256", f"--pwfile={directory}/password"]
        subprocess.run(
            [find_executable("initdb"), *data_arguments, *account_arguments, "-E", "UTF8", "--no-locale", "-N"],
            check=True,
            **process_options,
        )
        settings = f"-c listen_addresses='' -k {directory} -c fsync=off -c timezone=America/New_York"
        subprocess.run(
            [find_executable("pg_ctl"), *data_arguments, "-o", settings, "-l", f"{directory}/log", "-w", "start"],
            check=True,
            **process_options,
        )
        try:
            yield f"postgresql://owner:{quote(PASSWORD, safe='')}@/postgres?host={directory}"
        finally:
            subprocess.run(
                [find_executable("pg_ctl"), *data_arguments, "-m", "immediate", "stop"], check=True, **process_options
            )


def find_mysqld():
    """Return the path of MySQL's `mysqld`, or None. MariaDB's executable of the same name is rejected."""
    path = os.environ.get("TREEGEN_MYSQLD") or find_executable("mysqld")
    if path and "MariaDB" not in subprocess.check_output([path, "--no-defaults", "--version"], text=True):
        return path
    return None


def find_dbt():
    """Return the path of dbt, which needs its DuckDB adapter. It pins many packages, so use a separate environment."""
    return os.environ.get("TREEGEN_DBT") or shutil.which("dbt")


@contextmanager
def run_mysql():
    """Yield the URL of a server that listens only on a Unix socket. It generates its own TLS certificates."""
    with _create_server_directory() as (directory, process_options):
        command = [find_mysqld(), "--no-defaults", f"--datadir={directory}/data"]
        subprocess.run([*command, "--initialize-insecure"], check=True, **process_options)
        yield from _serve_mysql([*command, "--mysqlx=OFF", "--skip-log-bin"], directory, process_options)


@contextmanager
def run_mariadb():
    """Yield the URL of a server that listens only on a Unix socket."""
    with _create_server_directory() as (directory, process_options):
        common_arguments = ["--no-defaults", f"--datadir={directory}/data"]
        subprocess.run(
            [find_executable("mariadb-install-db"), *common_arguments, "--auth-root-authentication-method=normal"],
            check=True,
            **process_options,
        )
        yield from _serve_mysql([find_executable("mariadbd"), *common_arguments], directory, process_options)


def _serve_mysql(command, directory, process_options):
    """Start `command` and yield its URL. The default collation is case-insensitive and the time zone is not UTC."""
    import pymysql

    socket_path = f"{directory}/socket"
    settings = [
        f"--socket={socket_path}",
        "--skip-networking",
        "--character-set-server=utf8mb4",
        "--default-time-zone=-05:00",
    ]
    server = subprocess.Popen([*command, *settings], **process_options)
    try:
        _wait_until_ready(server, lambda: os.path.exists(socket_path))
        with pymysql.connect(unix_socket=socket_path, user="root") as connection:
            connection.cursor().execute("CREATE DATABASE scratch")
        yield f"mysql://root@localhost/scratch?unix_socket={socket_path}"
    finally:
        server.kill()
        server.wait()


def _wait_until_ready(server, is_ready):
    deadline = time.monotonic() + 180
    while not is_ready():
        if server.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"{server.args[0]} did not start.")
        time.sleep(0.1)


def find_trino():
    """Return the prefix of the conda environment that holds `trino-server` and its Java, or None."""
    launcher = os.environ.get("TREEGEN_TRINO") or shutil.which("trino-server")
    return launcher and Path(launcher).parents[1]


@contextmanager
def run_trino():
    """Yield the URL of a single Trino node on loopback, with a catalog in memory."""
    with socket.create_server(("127.0.0.1", 0)) as port_probe:
        port = port_probe.getsockname()[1]
    home = find_trino() / "opt" / "trino-server"
    with tempfile.TemporaryDirectory(prefix="treegen-") as directory:
        for name in ("etc/catalog", "plugin"):
            Path(directory, name).mkdir(parents=True)
        Path(directory, "plugin/memory").symlink_to(home / "plugin" / "memory")
        Path(directory, "etc/catalog/memory.properties").write_text("connector.name=memory\n")
        settings = {
            "node.environment": "test",
            "node.bind-ip": "127.0.0.1",
            "node.internal-address": "127.0.0.1",
            "http-server.http.port": port,
            "discovery.uri": f"http://127.0.0.1:{port}",
            "sql.path": "memory.default",
            "sql.default-function-catalog": "memory",
            "sql.default-function-schema": "default",
            "sql.forced-session-time-zone": "America/New_York",
            "task.concurrency": 1,
        }
        Path(directory, "config").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        java = [find_trino() / "bin" / "java", "-Xmx2g", "-XX:TieredStopAtLevel=1", "-Djdk.attach.allowAttachSelf=true"]
        command = [*java, "-Dconfig=config", "-cp", f"{home}/lib/*", "io.trino.server.TrinoServer"]
        with (
            open(f"{directory}/log", "w") as log,
            subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as server,
        ):
            try:
                _wait_until_ready(server, lambda: "SERVER STARTED" in Path(directory, "log").read_text())
                url = f"trino://127.0.0.1:{port}/memory/default"
                _wait_until_ready(server, lambda: _has_trino_worker(url))
                yield url
            finally:
                server.kill()


def _has_trino_worker(url):
    from treegen.database.engines.factory import connect_engine
    from treegen.errors import TreegenError

    try:
        with connect_engine(url) as engine:
            return bool(engine.run_query("SELECT * FROM system.runtime.nodes")["node_id"])
    except TreegenError:
        return False


@contextmanager
def run_spark_connect():
    """Yield the URL of a Spark Connect server on loopback, which runs in a separate process."""
    with socket.create_server(("127.0.0.1", 0)) as port_probe:
        port = port_probe.getsockname()[1]
    command = [sys.executable, "-c", f"from tests import servers; servers.serve_spark_connect({port})"]
    root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        _wait_until_ready(server, lambda: _is_listening(port))
        yield f"sc://127.0.0.1:{port}"


def serve_spark_connect(port):
    """Serve on `port` until standard input is closed."""
    settings = {
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(port),
    }
    with run_spark(**settings):
        sys.stdin.read()


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_spark(master="local[2]", **settings):
    from pyspark.sql import SparkSession

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    os.environ["PYSPARK_PYTHON"] = sys.executable
    with tempfile.TemporaryDirectory(prefix="treegen-") as directory:
        builder = SparkSession.builder.master(master)
        for name, value in (
            {
                "spark.driver.host": "127.0.0.1",
                "spark.driver.memory": "2g",
                "spark.ui.enabled": "false",
                "spark.ui.showConsoleProgress": "false",
                "spark.sql.shuffle.partitions": "2",
                "spark.sql.session.timeZone": "America/New_York",
                "spark.sql.warehouse.dir": directory,
            }
            | settings
        ).items():
            builder = builder.config(name, value)
        session = builder.getOrCreate()
        session.sparkContext.setLogLevel("OFF")
        try:
            yield session
        finally:
            session.stop()
