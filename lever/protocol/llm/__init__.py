"""The formats of LLM providers' HTTP APIs, and the detection of requests that go beyond inference. No I/O."""

INFER_OP = "infer"  # a model's one op
API_STYLES = ("anthropic", "openai", "gemini")

PROVIDER_TOOLS = "provider_tools"
REMOTE_URLS = "remote_urls"
STORED_OBJECTS = "stored_objects"
PERMITTED_FEATURE_KINDS = (PROVIDER_TOOLS, REMOTE_URLS, STORED_OBJECTS)
