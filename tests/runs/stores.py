"""The places that tests mirror to: a folder, and SeaweedFS's S3 server on loopback."""

import hashlib
import os
import subprocess
import time
from contextlib import suppress

import fsspec

from harness import free_port

SECRET = "a-secret-of-the-store"


class Folder:
    def __init__(self, root):
        self.root, self.url, self.env = root, f"file://{root}/store", {}

    def start(self):
        (self.root / "store").unlink(missing_ok=True)
        (self.root / "down").mkdir(exist_ok=True)
        (self.root / "down").rename(self.root / "store")

    def stop(self):
        (self.root / "store").rename(self.root / "down")
        (self.root / "store").touch()


class Seaweed:
    def __init__(self, root):
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self.root, self.ports, self.url = root, {name: free_port() for name in names}, "s3://bucket"
        self.env = {"AWS_ACCESS_KEY_ID": "detfit", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_DEFAULT_REGION": "us-east-1"}
        self.env |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}", "NO_PROXY": "127.0.0.1"}
        self.env |= {"AWS_EC2_METADATA_DISABLED": "true"}

    def start(self):
        command = ["weed", "server", "-s3", f"-dir={self.root}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=50"]
        command += ["-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in self.ports.items())]
        with (self.root / "log").open("a") as log:
            self.server = subprocess.Popen(command, env=os.environ | self.env, cwd=self.root, stderr=log, stdout=log)
        store, deadline = fsspec.filesystem("s3", skip_instance_cache=True), time.monotonic() + 90
        while self.server.poll() is None and time.monotonic() < deadline:
            with suppress(Exception):
                store.makedirs("bucket", exist_ok=True)
                store.pipe("bucket/ready", b"ready" * 100_000)
                return
            time.sleep(0.2)
        raise TimeoutError((self.root / "log").read_text()[-3000:])

    def stop(self):
        self.server.kill()
        self.server.wait()


def snapshot(place):
    """The hash of each file at a path or a URL."""
    store, root = fsspec.url_to_fs(str(place), skip_instance_cache=True, use_listings_cache=False)
    return {path.removeprefix(root): hashlib.sha256(store.cat_file(path)).hexdigest() for path in store.find(root)}
