import os
from unittest import mock

import pytest

from modelexpress.errors import IdentityError
from modelexpress.identity.checkpoint.revision import model_name, revision_of
from tests.support.stores import listing_server, s3_server


@pytest.mark.slow
def test_s3_revision_follows_the_objects(stack):
    client, environment = stack.enter_context(s3_server())
    stack.enter_context(mock.patch.dict(os.environ, environment))
    for key in ("a/tiny/model.safetensors", "b/tiny/model.safetensors", "a/tiny-2/model.safetensors"):
        client.put_object(Bucket="models", Key=key, Body=b"weights")
    first = revision_of("s3://models/a/tiny")
    assert (model_name("s3://models/b/tiny/"), revision_of("s3://models/b/tiny/")) == ("tiny", first)

    client.put_object(Bucket="models", Key="a/tiny/README.md", Body=b"text")
    assert revision_of("s3://models/a/tiny") == first
    client.put_object(Bucket="models", Key="a/tiny/model.safetensors", Body=b"retrain")
    assert revision_of("s3://models/a/tiny") != first

    with pytest.raises(IdentityError, match="no weight files"):
        revision_of("s3://models/nothing")
    with pytest.raises(IdentityError, match="NoSuchBucket"):
        revision_of("s3://missing/tiny")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_other_stores_revision_follows_the_etags(scheme, stack):
    etags = {"tiny/model.safetensors": "one", "tiny-2/model.safetensors": "one"}
    stack.enter_context(mock.patch.dict(os.environ, stack.enter_context(listing_server(etags))))
    first = revision_of(f"{scheme}://models/tiny")
    etags["tiny-2/model.safetensors"] = "two"
    assert revision_of(f"{scheme}://models/tiny") == first
    etags["tiny/model.safetensors"] = "two"
    assert revision_of(f"{scheme}://models/tiny") != first
