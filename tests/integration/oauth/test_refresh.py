"""A tool's `Auth`, against a real authorization server and on a clock that the test moves."""

import asyncio
import time

import pytest

from lever.common.limits import oauth as limits
from lever.upstream.credentials.oauth import token_store
from lever.upstream.credentials.oauth.token_refresh import OAuthTokenManager
from lever.upstream.credentials.resolver import CredentialResolver
from lever.upstream.mcp.transport.base import HttpRejectedError, UpstreamError
from tests.integration.oauth.login_helpers import load_notes_tool, log_in_in_process, open_secret_store
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio


class AuthFixture:
    def __init__(self, instance):
        self.clock_offset_seconds = 0
        self.tool = load_notes_tool(instance)
        self.credentials = CredentialResolver(open_secret_store(instance))
        self.logins = OAuthTokenManager(self.credentials, lambda: time.time() + self.clock_offset_seconds)
        self.auth = self.logins.get_auth_provider(self.tool)

    def saved(self):
        return token_store.load_login(self.credentials.secret_store, self.tool)

    async def renewed(self):
        await self.auth.renew(await self.auth.get_header(), b"")
        return await self.auth.get_header()


@pytest.fixture
async def broker(instance, hosted):
    await log_in_in_process(instance)
    hosted.lifetime *= 100  # so that refreshed tokens outlast the moved clock
    return AuthFixture(instance)


async def test_login_and_logout_are_followed(instance, hosted):
    broker = AuthFixture(instance)
    out = broker.logins.get_login_fingerprint(broker.tool)
    assert await broker.auth.get_header() == b""
    with pytest.raises(HttpRejectedError) as refusal:
        await broker.renewed()
    assert (refusal.value.status, refusal.value.hint) == (401, "Run `lever login notes`.")

    await log_in_in_process(instance)
    assert hosted.accepts(await broker.renewed())
    assert hosted.refreshes == 0
    assert broker.logins.get_auth_provider(load_notes_tool(instance)) is broker.auth
    fingerprint = broker.logins.get_login_fingerprint(broker.tool)
    await broker.renewed()
    assert broker.logins.get_login_fingerprint(broker.tool) == fingerprint != out

    token_store.delete_login(open_secret_store(instance), "notes")
    assert broker.logins.get_login_fingerprint(broker.tool) == out
    assert await broker.auth.get_header() == b""


async def test_a_changed_url_gets_no_token(broker, instance, entry):
    entry["url"] += "2"
    assert await broker.logins.get_auth_provider(load_notes_tool(instance)).get_header() == b""


async def test_a_damaged_login_asks_for_a_new_one(broker, instance, hosted):
    open_secret_store(instance).set("lever.oauth.notes", "{")
    with pytest.raises(HttpRejectedError, match="cannot be read"):
        await broker.renewed()
    await log_in_in_process(instance)
    assert hosted.accepts(await broker.renewed())


async def test_an_expired_token_is_refreshed_once_though_its_first_caller_cancels(broker, hosted):
    old = await broker.auth.get_header()
    broker.clock_offset_seconds = 3600
    hosted.may_refresh.clear()
    first, *rest = (asyncio.create_task(broker.auth.get_header()) for _ in range(21))
    await asyncio.to_thread(wait_until, lambda: hosted.refreshes)
    first.cancel()
    hosted.may_refresh.set()

    [new] = set(await asyncio.gather(*rest))
    await broker.auth.renew(old, b"")
    assert new != old
    assert hosted.accepts(new)
    assert hosted.refreshes == 1
    assert hosted.refresh == {broker.saved().refresh_token}
    assert not any(token.encode() in broker.credentials.masker.mask_text(token.encode()) for token in hosted.issued)


async def test_a_token_near_its_end_is_refreshed_with_no_call_waiting(broker, hosted):
    old = await broker.auth.get_header()
    broker.clock_offset_seconds = 3600 - limits.TOKEN_REFRESH_MARGIN_SECONDS / 2
    assert await broker.auth.get_header() == old
    await asyncio.to_thread(wait_until, lambda: hosted.refreshes)
    await broker.auth.renew(old, b"")
    assert await broker.auth.get_header() != old
    assert hosted.refreshes == 1


@pytest.mark.parametrize("rotates", [True, False])
async def test_refresh_continues_after_a_restart(broker, instance, hosted, rotates):
    hosted.rotates = rotates
    assert await broker.renewed() != await AuthFixture(instance).renewed()
    assert hosted.refreshes == 2


async def test_a_refresh_sends_the_present_client_secret(instance, hosted, entry):
    hosted.clients["mine"] = ("http://127.0.0.1:7777/callback", "first-secret")
    entry["oauth"] = {"client_id": "mine", "client_secret": {"secret": "app"}, "port": 7777}
    await log_in_in_process(instance, "first-secret")
    hosted.clients["mine"] = ("", "second-secret")
    open_secret_store(instance).set("app", "second-secret")
    assert hosted.accepts(await AuthFixture(instance).renewed())


async def test_a_refused_refresh_is_not_tried_again(broker, instance, hosted, caplog):
    hosted.refresh.clear()
    for broker.clock_offset_seconds in (0, 3600, 7200):
        with pytest.raises(HttpRejectedError, match=r"invalid_grant'\nRun `lever login notes`.$"):
            await broker.renewed()
    assert hosted.refreshes == 1
    assert not any(token in caplog.text for token in hosted.issued)
    await log_in_in_process(instance)
    assert hosted.accepts(await broker.auth.get_header())


async def test_a_server_that_refuses_every_token_causes_few_refreshes(broker, hosted):
    for _ in range(limits.MAX_REFRESHES):
        await broker.renewed()
    with pytest.raises(HttpRejectedError, match="rejects newly refreshed"):
        await broker.renewed()
    assert hosted.refreshes == limits.MAX_REFRESHES


async def test_a_network_error_keeps_the_refresh_token(broker, hosted):
    broker.clock_offset_seconds, hosted.reachable = 3600, False
    for _ in range(3):
        with pytest.raises(UpstreamError, match="cannot refresh") as error:
            await broker.auth.get_header()
        assert not isinstance(error.value, HttpRejectedError)
    assert hosted.refreshes == 1
    broker.clock_offset_seconds, hosted.reachable = 3600 + limits.REFRESH_RETRY_DELAY_SECONDS, True
    assert hosted.accepts(await broker.auth.get_header())


async def test_tokens_that_could_not_be_saved_are_saved_later(broker, instance, hosted):
    lock = instance.state / "logins.lock"
    lock.unlink()
    lock.mkdir()
    broker.clock_offset_seconds = 3600
    with pytest.raises(UpstreamError, match="logins.lock"):
        await broker.auth.get_header()
    lock.rmdir()
    broker.clock_offset_seconds += limits.REFRESH_RETRY_DELAY_SECONDS
    assert hosted.accepts(await broker.auth.get_header())
    assert (hosted.refreshes, hosted.refresh) == (1, {broker.saved().refresh_token})


@pytest.mark.parametrize("again", [False, True])
async def test_a_late_refresh_undoes_no_logout_or_login(broker, instance, hosted, again):
    hosted.may_refresh.clear()
    waiting = asyncio.create_task(broker.renewed())
    await asyncio.to_thread(wait_until, lambda: hosted.refreshes)
    token_store.delete_login(open_secret_store(instance), "notes")
    login = await log_in_in_process(instance) if again else None
    hosted.may_refresh.set()
    assert await waiting == (f"authorization: Bearer {login.access_token}\r\n".encode() if login else b"")
    assert broker.saved() == login
