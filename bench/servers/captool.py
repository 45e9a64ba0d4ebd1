"""The cheapest captool tool, so that the benchmark measures lever."""

from lever.captool import Tool

tool = Tool("echo")


@tool.op(read_only=True)
async def echo(text: str) -> str:
    """Say it back."""
    return text


if __name__ == "__main__":
    tool.run()
