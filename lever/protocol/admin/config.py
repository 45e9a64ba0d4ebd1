"""Admin methods that apply the config files and changed credentials."""

from lever.protocol.admin.method import AdminMethod, ChangesResponse, EmptyRequest, Request

PENDING_EDITS_NOTICE = "Other edits to the config files are not active. Run `lever reload` to apply them."


class SecretChangeRequest(Request):
    """Reports that the caller has changed the secret `name` in the store. The value is never sent."""

    name: str


RELOAD_CONFIG = AdminMethod[EmptyRequest, ChangesResponse](
    "reload", EmptyRequest, role="owner", audit_action="reload", error_codes=("invalid_config",)
)
REFRESH_CREDENTIALS = AdminMethod[EmptyRequest, ChangesResponse]("refresh", EmptyRequest, role="owner")
APPLY_SECRET_SET = AdminMethod[SecretChangeRequest, ChangesResponse](
    "secret_set", SecretChangeRequest, role="cli", audit_action="secret-set"
)
APPLY_SECRET_REMOVAL = AdminMethod[SecretChangeRequest, ChangesResponse](
    "secret_remove", SecretChangeRequest, role="cli", audit_action="secret-remove"
)
