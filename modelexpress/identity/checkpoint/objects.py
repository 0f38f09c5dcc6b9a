"""Lists a checkpoint in an object store, with the credentials that the Run:ai streamer uses."""

import json
import os
from collections.abc import Callable

from modelexpress.errors import IdentityError
from modelexpress.identity.checkpoint.files import decides_weights, holds_weights
from modelexpress.identity.source import short_digest

_TIMEOUT = 5
_Listing = list[tuple[str, str]]


def is_object_uri(location: str) -> bool:
    return location.lower().startswith(("s3://", "gs://", "az://"))


def object_revision(uri: str) -> str:
    """A digest of the weight files' keys, relative to `uri`, and their ETags."""
    scheme, _, path = uri.partition("://")
    bucket, _, prefix = path.partition("/")
    prefix = prefix.rstrip("/") + "/" if prefix.strip("/") else ""
    extra, list_objects = _STORES[scheme.lower()]
    try:
        listing = list_objects(bucket, prefix)
    except ImportError as error:
        raise IdentityError(
            f"cannot list {uri}: {error}. Install this package with its `{extra}` extra, or set MX_MODEL_REVISION."
        ) from None
    except _ListingError as error:
        raise IdentityError(f"cannot list {uri}: {error}. Check the credentials, or set MX_MODEL_REVISION.") from None
    objects = sorted((key.removeprefix(prefix), etag) for key, etag in listing)
    objects = [(name, etag) for name, etag in objects if decides_weights(name)]
    if not any(holds_weights(name) for name, _ in objects):
        raise IdentityError(f"{uri} holds no weight files. Give the prefix that holds the checkpoint.")
    return "etags-" + short_digest(json.dumps(objects))


class _ListingError(Exception):
    pass


def _list_s3(bucket: str, prefix: str) -> _Listing:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    config = Config(connect_timeout=_TIMEOUT, read_timeout=_TIMEOUT, retries={"total_max_attempts": 2})
    try:
        client = boto3.client("s3", endpoint_url=os.environ.get("RUNAI_STREAMER_S3_ENDPOINT"), config=config)
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [(item["Key"], item["ETag"]) for page in pages for item in page.get("Contents", ())]
    except (BotoCoreError, ClientError) as error:
        raise _ListingError(error) from None


def _list_gcs(bucket: str, prefix: str) -> _Listing:
    from google.api_core.exceptions import GoogleAPIError
    from google.auth.exceptions import GoogleAuthError
    from google.cloud.storage import Client

    try:
        key_file = os.environ.get("RUNAI_STREAMER_GCS_CREDENTIAL_FILE")
        client = Client.from_service_account_json(key_file) if key_file else Client()
        blobs = client.list_blobs(bucket, prefix=prefix, timeout=_TIMEOUT, retry=None)
        return [(blob.name, blob.etag) for blob in blobs]
    except (GoogleAPIError, GoogleAuthError, OSError) as error:
        raise _ListingError(error) from None


def _list_azure(container: str, prefix: str) -> _Listing:
    from azure.core.exceptions import AzureError
    from azure.identity import DefaultAzureCredential
    from azure.storage.blob import BlobServiceClient

    options = {"connection_timeout": _TIMEOUT, "read_timeout": _TIMEOUT, "retry_total": 0}
    env = os.environ.get
    try:
        if connection := env("AZURE_STORAGE_CONNECTION_STRING"):
            service = BlobServiceClient.from_connection_string(connection, **options)
        elif account := env("AZURE_STORAGE_ACCOUNT_NAME"):
            secret = env("AZURE_STORAGE_SAS_TOKEN") or env("AZURE_STORAGE_ACCOUNT_KEY")
            url = f"https://{account}.{env('AZURE_STORAGE_ENDPOINT_SUFFIX') or 'blob.core.windows.net'}"
            service = BlobServiceClient(url, secret or DefaultAzureCredential(), **options)
        else:
            raise _ListingError("AZURE_STORAGE_ACCOUNT_NAME is not set")
        blobs = service.get_container_client(container).list_blobs(name_starts_with=prefix or None)
        return [(blob.name, blob.etag) for blob in blobs]
    except (AzureError, ValueError) as error:
        raise _ListingError(error) from None


_STORES: dict[str, tuple[str, Callable[[str, str], _Listing]]] = {
    "s3": ("s3", _list_s3),
    "gs": ("gcs", _list_gcs),
    "az": ("azure", _list_azure),
}
