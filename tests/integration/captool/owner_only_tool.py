"""A tool with one op for anybody and one for the owner."""

from lever.captool import Audio, Call, Tool

tool = Tool("owners")
received_tunes = []


@tool.op(read_only=True)
async def count(call: Call) -> dict[str, object]:
    return {"heard": len(received_tunes), "for_owner": call.for_owner}


@tool.op(read_only=True, owner_only=True)
async def hum(tune: str) -> Audio:
    received_tunes.append(tune)
    return Audio(tune.encode(), "audio/wav")


if __name__ == "__main__":
    tool.run()
