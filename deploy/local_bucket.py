"""SeaweedFS, as an S3 server with one bucket. Its access key lies beside it, which is fit only for a trial."""

import json
import secrets
import signal
from contextlib import suppress
from shlex import quote

from processes import Server, find, from_conda, write_private

BUCKET = "unghost"
PORTS = tuple(f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc"))


def program():
    return find("weed", advice=f"Get it with `{from_conda('seaweedfs')}`.")


def server(folder):
    """Describe the server's process, which is stopped by a kill.

    Asked politely, its master ends first, and its filer then tries to reach that for half a minute. A write is in the
    files before it is answered, so a kill loses none.
    """
    return Server(folder, "bucket", folder / "bucket" / "s3.json", signal.SIGKILL)


def command(folder, ports, key, secret):
    """Write the server's settings into this folder, and return the command that starts it on loopback."""
    identity = {"name": "unghost", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    write_private(folder / "s3.json", json.dumps({"identities": [identity]}))
    (folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")  # Not seven volumes for each bucket.
    settings = ["-ip=127.0.0.1", "-master.telemetry=false", "-master.raftHashicorp", "-s3.port.iceberg=0"]
    volumes = [f"-dir={folder}", "-volume.max=1000", "-master.volumeSizeLimitMB=32", "-volume.preStopSeconds=0"]
    listening = [f"-{name}={ports[name]}" for name in PORTS]
    s3 = ["-s3", "-s3.config", folder / "s3.json"]
    return [program(), f"-config_dir={folder}", "server", *settings, *volumes, *listening, *s3]


def client(port, key, secret):
    import boto3
    from botocore.config import Config

    config = Config(proxies={}, retries={"total_max_attempts": 1}, connect_timeout=2)
    login = {"aws_access_key_id": key, "aws_secret_access_key": secret, "region_name": "us-east-1"}
    return boto3.Session().client("s3", endpoint_url=f"http://127.0.0.1:{port}", config=config, **login)


def takes_writes(s3):
    """Make the bucket once the server answers, and write twice: the second write waits out the server's first 15 s."""
    from botocore.exceptions import BotoCoreError, ClientError

    with suppress(BotoCoreError, ClientError):
        if not s3.list_buckets()["Buckets"]:
            s3.create_bucket(Bucket=BUCKET)
        return all(s3.put_object(Bucket=BUCKET, Key="ready", Body=body) for body in (b"soon", b"yes"))
    return False


def start(folder, ports):
    """Returns the keys' URL."""
    node, kept = server(folder), folder / "bucket" / "secret"
    node.mark.parent.mkdir(mode=0o700, exist_ok=True)
    if not kept.exists():
        write_private(kept, secrets.token_hex(16))
    login = ("unghost", kept.read_text())
    write_private(
        folder / "credentials", "[default]\naws_access_key_id = {}\naws_secret_access_key = {}\n".format(*login)
    )
    s3 = client(ports["s3.port"], *login)
    node.start(command(node.mark.parent, ports, *login), ports["s3.port"], lambda: takes_writes(s3), {})
    return f"s3://{BUCKET}/keys?snapshots=none"


def exports(folder, ports):
    return [
        "unset AWS_PROFILE AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_ENDPOINT_URL_S3",
        f"export AWS_ENDPOINT_URL=http://127.0.0.1:{ports['s3.port']}",
        f"export AWS_SHARED_CREDENTIALS_FILE={quote(str(folder / 'credentials'))}",
    ]
