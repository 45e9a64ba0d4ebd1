"""The agent's grants, and the record of their last registration with harnesses."""

import msgspec

from lever.agent.harnesses.types import UserEnvironment
from lever.agent.llm_endpoints import GrantedLlm


class AgentGrants(msgspec.Struct, frozen=True):
    tools: list[str]
    models: list[GrantedLlm]
    routing: bool = False


class RegistrationRecord(msgspec.Struct, frozen=True):
    harnesses: list[str]
    user: UserEnvironment
    grants: AgentGrants
