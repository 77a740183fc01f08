"""Settings that keep Ray, MinIO and the cloud clients on this machine, here and in child processes."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

SETTINGS = ("AWS_", "AZURE_", "FSSPEC_", "GOOGLE_", "HF_", "HUGGING_FACE_", "ROLLMILL_LENT_")


def apply():
    for name in [name for name in os.environ if name.startswith(SETTINGS) or name == "RAY_ADDRESS"]:
        del os.environ[name]
    home = tempfile.mkdtemp(prefix="rollmill-home-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Without this file, Ray's dashboard asks cloud metadata services where it runs.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=home,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_worker_niceness="0",  # At Ray's 15, the tests that run beside a worker starve it for minutes.
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        NO_GCE_CHECK="true",
        STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
        AZURE_STORAGE_CONNECTION_STRING="BlobEndpoint=http://127.0.0.1:9/test",
        AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",  # Never a metadata service.
        HF_ENDPOINT="http://127.0.0.1:9",
        HF_HOME=f"{home}/huggingface",
        HF_HUB_DISABLE_XET="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
        MINIO_CALLHOME_ENABLE="off",
    )
