"""The mTLS server for agents. It parses requests and writes responses; the gate makes every decision."""
