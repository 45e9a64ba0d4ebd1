"""Which of a tool's resources and prompts an agent may list: those that it could currently read or get.

A list, subscription or completion request has no token, so it requires an `obtain` grant or an active delegation.
Being named in a `delegate` grant is not sufficient.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lever.auth.policy.authorize import NO_GRANT, Allow, evaluate_grants
from lever.auth.policy.grants import Policy
from lever.auth.tokens.claims import Claims
from lever.common.errors import Refusal
from lever.config.schema import ToolConfig
from lever.gate.catalog.enabled_ops import get_tool_argument_rules, is_op_enabled


@dataclass(frozen=True, slots=True)
class VisibilityFilter:
    policy: Policy
    tool: ToolConfig
    agent: str
    op: str
    delegations: Sequence[Claims]
    read_only_refusal: Refusal | None  # set for a read-only agent that lacks the owner's approval

    def authorize(self, arguments: Mapping[str, object] | None = None) -> Allow | Refusal:
        """Authorize visibility for `arguments` or, if None, for anything under the op."""
        if not is_op_enabled(self.tool, None, self.op):
            return NO_GRANT
        if self.read_only_refusal is not None:
            return self.read_only_refusal if self.policy.may_use(self.agent, self.tool.name, self.op) else NO_GRANT
        rules = get_tool_argument_rules(self.tool, None, self.op, arguments or {})
        decision = evaluate_grants(self.policy, self.agent, self.tool.name, self.op, arguments, rules)
        for claims in self.delegations:
            if isinstance(decision, Allow):
                break
            refusal = None if arguments is None else claims.check_arguments(arguments)
            if refusal is None:
                decision = evaluate_grants(
                    self.policy, self.agent, self.tool.name, self.op, arguments, rules, claims.by
                )
            elif decision is NO_GRANT:
                decision = refusal
        return decision

    def is_visible(self, arguments: Mapping[str, object] | None = None) -> bool:
        return isinstance(self.authorize(arguments), Allow)
