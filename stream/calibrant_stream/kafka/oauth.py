"""Tokens for SASL OAUTHBEARER: by OIDC client credentials, or signed for Amazon MSK's IAM."""

import asyncio
import base64
import time
from functools import cache
from urllib.parse import quote_plus

import aiohttp
from aiokafka.abc import AbstractTokenProvider
from pydantic import SecretStr

from calibrant_models.errors import UserError, require_extra
from calibrant_stream.addresses import may_use_proxy
from calibrant_stream.config import Kafka

RENEW_AT = 0.5  # of a token's life, as a connection may last only as long as its token
USUAL_LIFE_S = 60
REQUEST_WITHIN = aiohttp.ClientTimeout(total=8)


def token_provider(kafka: Kafka) -> AbstractTokenProvider:
    if kafka.aws_region:
        require_extra("aws", "Amazon MSK's IAM")
        return _MskIam(kafka.aws_region)
    extensions = tuple(kafka.oauth_extensions.items())
    return _client_credentials(kafka.token_url, kafka.username, kafka.password, kafka.oauth_scope, extensions)


class _ClientCredentials(AbstractTokenProvider):
    def __init__(
        self, url: str, client: str, secret: SecretStr, scope: str | None, extensions: tuple[tuple[str, str], ...]
    ) -> None:
        self._url, self._client, self._secret, self._extensions = url, client, secret, dict(extensions)
        self._form = {"grant_type": "client_credentials"} | ({"scope": scope} if scope else {})
        self._token, self._renew_at = "", 0.0

    async def token(self) -> str:
        if time.monotonic() >= self._renew_at:
            try:
                self._token, life_s = await self._ask()
            except UserError:
                raise
            except (aiohttp.ClientError, TimeoutError, KeyError, TypeError, ValueError) as error:
                raise ConnectionError(f"{self._url} gives no token ({type(error).__name__})") from None
            self._renew_at = time.monotonic() + RENEW_AT * life_s
        return self._token

    def extensions(self) -> dict[str, str]:
        return self._extensions

    async def _ask(self) -> tuple[str, float]:
        pair = f"{quote_plus(self._client)}:{quote_plus(self._secret.get_secret_value())}"  # RFC 6749, 2.3.1
        login = {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
        async with (
            aiohttp.ClientSession(trust_env=may_use_proxy(self._url), timeout=REQUEST_WITHIN) as session,
            session.post(self._url, data=self._form, headers=login, allow_redirects=False) as response,
        ):
            if response.status in (400, 401, 403, 404):
                raise UserError(
                    f"{self._url} refused the client {self._client} with status {response.status}. "
                    "Check token_url, username, oauth_scope and CALIBRANT_KAFKA__PASSWORD."
                )
            answer = await response.json()
        return answer["access_token"], float(answer.get("expires_in", USUAL_LIFE_S))


_client_credentials = cache(_ClientCredentials)  # every connection of a process shares its token


class _MskIam(AbstractTokenProvider):
    def __init__(self, region: str) -> None:
        self._region = region

    async def token(self) -> str:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

        try:
            return str((await asyncio.to_thread(MSKAuthTokenProvider.generate_auth_token, self._region))[0])
        except Exception as error:  # botocore's own, or AttributeError where it found no credentials
            raise ConnectionError(f"there are no AWS credentials to sign with ({type(error).__name__})") from None
