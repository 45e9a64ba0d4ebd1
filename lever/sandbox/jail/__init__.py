"""`lever run`: an agent's jail. The init process runs inside it; the rest runs on the host and does not trust
the jail.
"""
