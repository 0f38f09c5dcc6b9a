"""Object stores on loopback."""

import contextlib
import http.server
import json
import threading
from urllib.parse import parse_qs, urlparse


@contextlib.contextmanager
def s3_server():
    """Moto's S3. Yields a client, with the bucket `models`, and the variables that point others at it."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        client = boto3.client("s3", "us-east-1", endpoint_url=url, aws_access_key_id="id", aws_secret_access_key="key")
        client.create_bucket(Bucket="models")
        environment = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "id",
            "AWS_SECRET_ACCESS_KEY": "key",
            "AWS_DEFAULT_REGION": "us-east-1",
            "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
        }
        yield client, environment
    finally:
        server.stop()


@contextlib.contextmanager
def listing_server(etags):
    """A stand-in for the list calls of Google Cloud Storage and Azure. The clients that talk to it are real."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            query = parse_qs(urlparse(self.path).query)
            found = {key: etag for key, etag in etags.items() if key.startswith(query.get("prefix", [""])[0])}
            if "restype" in query:
                blobs = "".join(
                    f"<Blob><Name>{key}</Name><Properties><Etag>{etag}</Etag>"
                    "<BlobType>BlockBlob</BlobType></Properties></Blob>"
                    for key, etag in found.items()
                )
                kind, body = "xml", f"<EnumerationResults><Blobs>{blobs}</Blobs><NextMarker/></EnumerationResults>"
            else:
                kind, body = "json", json.dumps({"items": [{"name": k, "etag": e} for k, e in found.items()]})
            self.send_response(200)
            self.send_header("Content-Type", f"application/{kind}")
            self.end_headers()
            self.wfile.write(body.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield {
                "STORAGE_EMULATOR_HOST": url,
                "GOOGLE_CLOUD_PROJECT": "test",
                "AZURE_STORAGE_CONNECTION_STRING": f"AccountName=test;AccountKey=a2V5;BlobEndpoint={url}/test",
            }
        finally:
            server.shutdown()
