"""PostgreSQL for tests and benchmarks: alone, with a standby, or three under Patroni with etcd."""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg
import yaml

from tests.support.served import ROOT, free_port
from tests.support.waiting import eventually

BIN = max(Path("/usr/lib/postgresql").glob("*/bin"), default=Path("/usr/bin"))
# PostgreSQL refuses to run as root.
OWNER = pwd.getpwnam("postgres") if os.geteuid() == 0 else None


class Processes:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="hanmq-", dir="/var/tmp"))
        if OWNER:
            os.chown(self.folder, OWNER.pw_uid, OWNER.pw_gid)
        self.running = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()
        shutil.rmtree(self.folder, ignore_errors=True)

    def spawn(self, name, command, env=None):
        if OWNER:
            # The interpreter may be in root's home, so the user keeps the right to read anything.
            keep = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
            command = [
                "setpriv",
                f"--reuid={OWNER.pw_uid}",
                f"--regid={OWNER.pw_gid}",
                "--clear-groups",
                *keep,
                *command,
            ]
        env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "HOME": str(self.folder)} | (env or {})
        with (self.folder / f"{name}.log").open("a") as log:
            self.running[name] = subprocess.Popen(
                list(map(str, command)), cwd=self.folder, env=env, stdout=log, stderr=log
            )
        return self.running[name]

    def run(self, *command):
        assert self.spawn("setup", command).wait() == 0, (self.folder / "setup.log").read_text()

    def kill(self, name):
        """SIGKILL a process and all that it started, as if its machine had died."""
        process, family = self.running.pop(name), []
        roots = [process.pid] if process.poll() is None else []
        with suppress(OSError, ValueError):
            # Patroni detaches the postmaster that it starts.
            roots.append(int((self.folder / name / "postmaster.pid").read_text().split()[0]))
        for pid in roots:
            with suppress(psutil.Error):
                root = psutil.Process(pid)
                if Path(root.cwd()).is_relative_to(self.folder):
                    root.suspend()
                    family += [root, *root.children(recursive=True)]
        for member in family:
            with suppress(psutil.Error):
                member.kill()
        process.wait()
        psutil.wait_procs(family, timeout=5)
        (self.folder / name / "postmaster.pid").unlink(missing_ok=True)

    def kill_all(self):
        for name in list(self.running):
            self.kill(name)


def query(url, statement):
    """The rows, or None if the database cannot be reached."""
    with suppress(psycopg.OperationalError), psycopg.connect(url, autocommit=True, connect_timeout=2) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else [()]


class Postgres(Processes):
    env = None

    def start(self):
        self.run("initdb", "-D", "primary", "-U", "postgres", "--auth=trust", "--no-sync", "-E", "UTF8")
        self.port = self._serve("primary")
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        eventually(lambda: query(self.url, "SELECT 1"))
        return self

    def add_standby(self):
        self.run("pg_basebackup", "-D", "standby", "-d", self.url, "-R", "--no-sync", "--checkpoint=fast")
        self.start_standby()
        return self

    def start_standby(self):
        self._serve("standby")
        replaying = "SELECT 1 FROM pg_stat_replication WHERE state = 'streaming' AND replay_lsn IS NOT NULL"
        eventually(lambda: query(self.url, replaying))

    def stop_standby(self):
        self.kill("standby")
        eventually(lambda: query(self.url, "SELECT 1 FROM pg_stat_replication") == [])

    def fail_over(self):
        """Lose the primary, and promote the stopped standby at its address."""
        self.kill("primary")
        self._serve("standby", self.port)
        eventually(lambda: query(self.url, "SELECT pg_promote()"))

    def make_synchronous(self, names="*"):
        query(self.url, f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        query(self.url, "SELECT pg_reload_conf()")
        eventually(lambda: query(self.url, "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"))

    def plain_url(self):
        """For a new user who may do no more than the docs ask."""
        query(self.url, "CREATE USER plain; GRANT CREATE ON DATABASE postgres TO plain")
        return self.url.replace("postgres@", "plain@")

    def _serve(self, name, port=None):
        port = port or free_port()
        self.spawn(name, ["postgres", "-D", name, "-p", port, "-h", "127.0.0.1", "-k", self.folder], self.env)
        return port


class Patroni(Processes):
    """Three of each, from the settings in docker/patroni with other addresses and paths."""

    def start(self):
        self._etcd = {f"etcd{n}": (free_port(), free_port()) for n in range(3)}
        self.ports = {f"postgres{n}": free_port() for n in range(3)}
        for name, port in self.ports.items():
            settings = yaml.safe_load((ROOT / "docker/patroni/patroni.yml").read_text())
            address, api = f"127.0.0.1:{port}", f"127.0.0.1:{free_port()}"
            settings |= {"name": name, "restapi": {"listen": api, "connect_address": api}}
            settings["etcd3"] = {"hosts": [f"127.0.0.1:{client}" for client, _ in self._etcd.values()]}
            settings["bootstrap"]["post_bootstrap"] = str(ROOT / "docker/patroni/create-user.sh")
            settings["postgresql"] |= {
                "listen": address,
                "connect_address": address,
                "data_dir": str(self.folder / name),
                "pgpass": str(self.folder / f"{name}.pgpass"),
                "parameters": {"unix_socket_directories": str(self.folder)},
            }
            (self.folder / f"{name}.yml").write_text(yaml.safe_dump(settings))
        self.start_missing()
        return self

    def url(self, ports=None, user="hanmq:secret"):
        return f"postgresql://{user}@{','.join(f'127.0.0.1:{port}' for port in ports or self.ports.values())}/hanmq"

    def query(self, statement):
        return query(self.url(user="postgres:admin") + "?target_session_attrs=read-write", statement)

    def primary(self):
        [(port,)] = eventually(lambda: self.query("SELECT inet_server_port()"), 90)
        return next(name for name, its in self.ports.items() if its == port)

    def start_missing(self):
        members = ",".join(f"{name}=http://127.0.0.1:{peer}" for name, (_, peer) in self._etcd.items())
        for name in self._etcd.keys() - self.running.keys():
            client, peer = (f"http://127.0.0.1:{port}" for port in self._etcd[name])
            urls = [f"--listen-client-urls={client}", f"--advertise-client-urls={client}"]
            urls += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
            unsupported = {"ETCD_UNSUPPORTED_ARCH": "arm64"}
            self.spawn(name, ["etcd", f"--name={name}", f"--initial-cluster={members}", *urls], unsupported)
        secrets = {"PATRONI_SUPERUSER_PASSWORD": "admin", "PATRONI_REPLICATION_PASSWORD": "admin"}
        for name in self.ports.keys() - self.running.keys():
            self.spawn(
                name, [sys.executable, "-m", "patroni", f"{name}.yml"], secrets | {"HANMQ_DB_PASSWORD": "secret"}
            )
        eventually(lambda: self.query("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"), 150)
