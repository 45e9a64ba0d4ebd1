"""Human-readable output of the broker's status."""

from lever.cli.output import print_line, print_table
from lever.protocol.admin.lifecycle import StatusResponse


def print_status(status: StatusResponse) -> None:
    """Print the broker, its tools and its agents, followed by errors and warnings."""
    print_line(f"{status['name']} is up at {status['url']} (pid {status['pid']})")
    if tools := status["tools"]:
        rows = [
            (tool["name"], tool["state"], tool["pid"], tool["transport"], tool["ops"], tool["restarts"])
            for tool in tools
        ]
        print_line()
        print_table([("TOOL", "STATE", "PID", "TRANSPORT", "OPS", "RESTARTS"), *rows])
    if llms := status["models"]:
        print_line()
        print_table([("MODEL", "STATE", "STYLE"), *((llm["name"], llm["state"], llm["style"]) for llm in llms)])
    if sandboxed := [tool["name"] for tool in tools if tool.get("sandboxed")]:
        print_line(f"In a sandbox: {', '.join(sandboxed)}")
    if deployments := [(tool["name"], deployment) for tool in tools for deployment in tool.get("deployments", ())]:
        print_line()
        deployment_rows = [
            (name, deployment["name"], deployment["agent"], deployment["why"] or "serving")
            for name, deployment in deployments
        ]
        print_table([("TOOL", "DEPLOYMENT", "FOR", "STATE"), *deployment_rows])
    print_line()
    print_table([("AGENT", "STATE"), *((agent["name"], agent["state"]) for agent in status["agents"])])
    failed = [tool for tool in tools if tool["error"]]
    llms_without_key = [llm for llm in llms if llm["error"]]
    denials = [f"{tool['name']}: {denial}" for tool in tools for denial in tool.get("sandbox_denials", ())]
    if failed or llms_without_key or denials or status["warnings"]:
        print_line()
    for tool in failed:
        print_line(f"{tool['name']}: {tool['error']} (see `lever logs {tool['name']}`)", color="red")
    for denial in denials:
        print_line(denial, color="yellow")
    for llm in llms_without_key:
        print_line(f"{llm['name']}: {llm['error']}", color="red")
    for warning in status["warnings"]:
        print_line(f"warning: {warning}", color="yellow")
