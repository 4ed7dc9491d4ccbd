"""Hadoop's S3 settings as pyarrow's. tests/deploy/test_s3.py runs them against a server."""

import pytest

from zoo_spark_serving.spark.parquet.stores import NeedsSpark, path_of, s3_arguments

S3A = "org.apache.hadoop.fs.s3a"
DEFAULT_PROVIDERS = f"""{S3A}.TemporaryAWSCredentialsProvider,
    {S3A}.SimpleAWSCredentialsProvider,
    software.amazon.awssdk.auth.credentials.EnvironmentVariableCredentialsProvider,
    {S3A}.auth.IAMInstanceCredentialsProvider"""
KEYS = {"access.key": "id", "secret.key": "secret"}
PLAIN = {"scheme": "https", "region": ""}


def arguments(settings):
    return s3_arguments(
        lambda name: {"aws.credentials.provider": DEFAULT_PROVIDERS, **settings}.get(name, "")
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        ({"endpoint": "s3.amazonaws.com", "endpoint.region": "eu-west-1"}, {"region": "eu-west-1"}),
        (KEYS, {"access_key": "id", "secret_key": "secret", "session_token": None}),
        ({**KEYS, "session.token": "t"}, {"access_key": "id", "secret_key": "secret", "session_token": "t"}),
        ({**KEYS, "aws.credentials.provider": f"{S3A}.auth.IAMInstanceCredentialsProvider"}, {}),
        ({**KEYS, "aws.credentials.provider": f"{S3A}.AnonymousAWSCredentialsProvider"}, {"anonymous": True}),
        ({"encryption.algorithm": "SSE-KMS"}, {}),
        (
            {"endpoint": "s3.ap-southeast-2.amazonaws.com"},
            {
                "region": "ap-southeast-2",
                "endpoint_override": "s3.ap-southeast-2.amazonaws.com",
                "force_virtual_addressing": True,
            },
        ),
        (
            {"endpoint": "store:9000/", "connection.ssl.enabled": "false", "path.style.access": "true"},
            {
                "scheme": "http",
                "region": "us-east-1",
                "endpoint_override": "store:9000",
                "force_virtual_addressing": False,
            },
        ),
    ],
)
def test_settings_that_pyarrow_can_follow(settings, expected):
    assert arguments(settings) == {**PLAIN, **expected}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"aws.credentials.provider": f"{S3A}.auth.AssumedRoleCredentialProvider"}, "AssumedRole"),
        ({"aws.credentials.provider": f"com.example.Vault, {DEFAULT_PROVIDERS}"}, "Vault"),
        ({"proxy.host": "proxy"}, "fs.s3a.proxy.host"),
        ({"encryption.algorithm": "CSE-KMS"}, "CSE-KMS"),
        ({"server-side-encryption-algorithm": "SSE-C"}, "SSE-C"),
    ],
)
def test_settings_that_only_hadoop_can_follow(settings, reason):
    with pytest.raises(NeedsSpark, match=reason):
        arguments({**KEYS, **settings})


def test_paths_lose_their_escapes_and_passwords():
    assert path_of("s3a://id:secret@bucket/a%20b/k=%2541/f") == "bucket/a b/k=%41/f"
    assert path_of("file:///data/a%20b") == "/data/a b"
