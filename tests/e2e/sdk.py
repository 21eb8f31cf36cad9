"""The official client."""

import openai

from tests.e2e.server import TIMEOUT_S, Server


def client_of(server: Server) -> openai.OpenAI:
    """It never retries, which would hide a failure."""
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0, timeout=TIMEOUT_S)
