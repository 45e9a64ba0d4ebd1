"""The owner's web page: a Starlette app that runs in its own process, as a client of the admin socket."""
