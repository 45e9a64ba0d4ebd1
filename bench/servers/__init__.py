"""The servers behind lever and its peers. Each has one op, `echo`, and costs as little as it can."""
