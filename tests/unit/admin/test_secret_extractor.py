"""Which parts of an entry become secrets."""

import json
import random
import string

import pytest

from lever.admin.services.tool_install.secret_extractor import SecretExtractor
from lever.config.credential_detection import find_credentials
from lever.config.tools.credential_expansion import expand_placeholders

KEY = "q7w3e9r1t5y8u2i6o4p0a3s7d1f9g5h2"
SHA = "586af71c0de94b1a8f3d2e7b6c5a49018d7e6f3a"


def extract_secrets(entry, hidden=()):
    extractor = SecretExtractor("a", (), hidden)
    extractor.extract_secrets(entry, {})
    return extractor.secret_values


@pytest.mark.parametrize(
    ("secret", "arguments"),
    [
        *(
            ("hunter22", ["-c", script])
            for script in (
                "TOKEN=@@ /opt/server",
                "TOKEN=@@;/opt/server",
                "TOKEN=@@\n/opt/server",
                "export API_KEY='@@' && exec /opt/server",
                'cd /opt; A=1 PGPASSWORD="@@" ./server | cat',
                "/opt/server --token @@ --root /srv",
                "/opt/server --api-key=@@ /srv",
                "/opt/server --header 'Authorization: Bearer @@' /srv",
                "/opt/server --header 'X-Api-Key: @@' /srv",
                "/opt/server 'Server=db;Password=@@;' /srv",
                """/opt/server --config "{\\"apiKey\\": \\"@@\\"}" /srv""",
                "curl -u me:@@ https://a.example",
                "sh -c 'TOKEN=@@ /opt/server'",
            )
        ),
        ("two words", ["-c", "PASSWORD='@@' /opt/server"]),
        ("two words", ["--password", "@@"]),
        ("-S3cretPw9", ["--password", "@@"]),
        ("S3cretPw9", ["-p@@"]),
        ("hunter22", ["--use-token", "@@"]),
        ("S3c/ret#Pw9", ["postgres://app:@@@db/app"]),
        ("hunter22", ["-c", "server -H 'Authorization: ApiKey @@'"]),
        (SHA[:32], ["https://rpc.example/v3/@@"]),
        ("a&b;c d", ["--password=@@"]),
        ("two words", ["Server=db;User Id=app;Password=@@;Encrypt=true"]),
        ("hunter22", ["Password=@@;Server=db"]),
        ("hunter22", ["Driver={ODBC 18};Server=db;Uid=app;Pwd=@@"]),
        ("hunter22", ["host=db password=@@ dbname=app"]),
        ("hunter22", ["password=@@ dbname=app"]),
        ("hunter22", ["jdbc:sqlserver://db:1433;user=app;password=@@;"]),
        ("hunter22", ["jdbc:postgresql://db/app?user=app&password=@@&ssl=true"]),
        ("hunter22", ["app:@@@tcp(db:3306)/app"]),
        ("p@ss%2Fword", ["postgresql://app:@@@db/app"]),
        ("hunter22", ["--url=redis://:@@@cache:6379"]),
        ("hunter22", ["https://a.example/mcp?profile=x&api_key=@@&b=1"]),
        ("hunter22", ["--header", "Authorization:Bearer @@"]),
        ("hunter22", ["-u", "me:@@"]),
        ("hunter22", ["-e", "DB_PASSWORD=@@"]),
        ("hunter22", ["--command=TOKEN=@@ /opt/server"]),
        ('a\\"b c', ["--config", '{"db": {"password": "@@", "path": "/srv"}}']),
        ("hunter22", ["--config", '{"auth": {"token": "@@"}}']),
        ("hunter22", ["--config", json.dumps(json.dumps({"searchApiKey": "@@"}))]),
        ("hunter22", ["--config=" + json.dumps(json.dumps(json.dumps({"secret": "@@"})))]),
        (f"napi_{KEY}", ["start", "@@"]),
        (KEY, ["-c", "/opt/server @@ /srv"]),
        (KEY, ["--config", '{"values": ["@@"]}']),
        (KEY, ["https://a.example/s/@@/mcp"]),
        (SHA[:32], ["https://@@@errors.example/1"]),
        (f"fc-{SHA[:32]}", ["@@"]),
        ("AKIA" + "IOSFODNN7EXAMPLE", ["@@"]),
        ("wJalrXUtnFEMI/K7MDENG/bPxRfiCYzQ9w3LmT8x", ["@@"]),
        (f"{SHA[:32]}-us12", ["@@"]),
        ("SG." + "a" * 22 + "." + "b" * 43, ["@@"]),
    ],
)
def test_only_the_key_is_extracted_from_arguments(secret, arguments):
    command = ["bash", *(word.replace("@@", secret, 1) for word in arguments)]
    entry = {"command": list(command)}

    secrets = extract_secrets(entry)

    assert list(secrets.values()) == [secret]
    values = {name: secrets[setting["secret"]] for name, setting in entry["env"].items()}
    assert [expand_placeholders(word, values) for word in entry["command"]] == command
    assert secret not in " ".join(entry["command"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MYSQL_PWD", "hunter22"),
        ("DB_PW", "hunter22"),
        ("CONNECTION_STRING", "Server=db;User Id=app;Password=hunter22;"),
        ("STORAGE", "DefaultEndpointsProtocol=https;AccountName=a;AccountKey=aGVsbG8=;EndpointSuffix=b"),
        ("JAVA_OPTS", "-Xmx1g -Ddb.password=hunter22"),
        ("SERVICE", KEY),
        ("SIGNER", "-----BEGIN PRIVATE KEY-----\nabcd\n-----END PRIVATE KEY-----"),
    ],
)
def test_a_variable_with_a_credential_is_stored_whole(name, value):
    assert list(extract_secrets({"command": ["a"], "env": {name: value}}).values()) == [value]


@pytest.mark.parametrize(
    "arguments",
    [
        ["-y", "@modelcontextprotocol/server-sequential-thinking@2025.7.1", "awslabs.aws-documentation-mcp-server"],
        ["sk-learn-model-context-server", "MyCompanyInternalMcpServer2024", "claude-3-5-sonnet-20241022"],
        [f"ghcr.io/acme/server@sha256:{SHA}{SHA[:24]}", "acme/auth:latest", f"git+https://a.example/b/c@{SHA}"],
        [SHA, "3f2b8c1e-9d4a-4e7b-8a6c-1f0e2d3c4b5a", f"sha512-{KEY}{KEY.upper()}==", f"0x{SHA}"],
        [f"/usr/lib/{KEY}-node/bin/node", f"./{KEY}", f"/nonexistent/{KEY}/server", "src/main/Server2024Impl"],
        ["--spreadsheet-id", KEY, f"--commit={KEY}", json.dumps({"databaseId": KEY})],
        ["--auth", "oauth", "--max-tokens", "4096", "--key-file", "a", "--key", "keys/a.pem", "--sort-key", "name"],
        ["--user", "1000:1000", "https://auth:8443/mcp", "arn:aws:secretsmanager:us-east-1:1:secret:app"],
        ["-c", 'TOKEN=$TOKEN A_KEY="${B}" C_KEY=$(cat /etc/key) D_KEY="$(/opt/helper x)" /opt/server'],
        ["-p8080", "-python3.11", "--auth", "-read-only", "--use-auth", "stdio", "redis://cache:6379/a@b"],
        ["-c", "TOKEN= /opt/server --auth --verbose"],
        ["--header", "Authorization:${AUTH_HEADER}", "--token", "{env:TOKEN}", "postgres://app:{env:P}@db/app"],
    ],
)
def test_ordinary_arguments_stay(arguments):
    assert extract_secrets({"command": ["a", *arguments]}) == {}


def test_ordinary_variables_stay():
    env = {"PWD": "/usr", "AUTH_PROVIDER": "github", "TOKEN_TIMEOUT": "30", "CLIENT_ID": KEY, "GIT_COMMIT": SHA}
    assert extract_secrets({"command": ["a"], "env": env}) == {}


@pytest.mark.parametrize("alphabet", [string.ascii_letters + string.digits, string.ascii_lowercase + string.digits])
def test_nearly_all_random_positional_keys_are_detected(alphabet):
    generator = random.Random(1)
    keys = ["".join(generator.choices(alphabet, k=32)) for _ in range(500)]
    assert sum(bool(find_credentials(key)) for key in keys) >= 490


def test_a_key_in_the_path_of_a_url_becomes_a_placeholder():
    entry = {"url": f"https://a.example/s/{KEY}/mcp?b=1"}
    assert extract_secrets(entry) == {"a-path-key": KEY}
    assert entry == {
        "url": "https://a.example/s/{query:path_key}/mcp?b=1",
        "query": {"path_key": {"secret": "a-path-key"}},
    }


def test_the_user_and_password_of_a_url_become_a_basic_header():
    entry = {"url": "https://me:p%40ss@a.example/mcp"}
    assert extract_secrets(entry) == {"a-authorization": "bWU6cEBzcw=="}
    assert entry["url"] == "https://a.example/mcp"
    assert entry["headers"] == {"Authorization": {"secret": "a-authorization", "prefix": "Basic "}}


def test_a_known_password_is_not_extracted_from_a_package_name():
    entry = {"command": ["npx", "server-postgres", "postgres"]}
    extract_secrets(entry, hidden=["postgres"])
    assert entry["command"] == ["npx", "server-postgres", "{env:ARG_ARGUMENT}"]
