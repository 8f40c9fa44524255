"""Credentials that can be refreshed without a token server."""

import datetime
import itertools

from aiobotocore.credentials import AioRefreshableCredentials
from aiobotocore.session import AioSession
from google.auth.credentials import Credentials


def refreshing_session(tokens, first="stale"):
    """For S3. Its token is `first`, and seems valid for a day. `tokens` gives each next one, or an error to raise."""

    async def refresh():
        if isinstance(token := next(tokens), Exception):
            raise token
        return {"access_key": "test", "secret_key": "test", "token": token, "expiry_time": tomorrow.isoformat()}

    session, tomorrow = AioSession(), datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)
    session._credentials = AioRefreshableCredentials("test", "test", first, tomorrow, refresh, "test")
    return session


class RenewableToken(Credentials):
    """The same for GCS."""

    def __init__(self, tokens=None):
        super().__init__()
        self.token, self._tokens = "stale", tokens or itertools.repeat("fresh")

    def refresh(self, request):
        if isinstance(token := next(self._tokens), Exception):
            raise token
        self.token, self.expiry = token, None
