"""Runs git on the host, as the owner."""

import subprocess

IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "Test"), ("EMAIL", "test@example.com"))
}
ENVIRONMENT = {"PATH": "/usr/bin:/bin", "GIT_CONFIG_NOSYSTEM": "1", "GIT_EDITOR": "true", **IDENTITY}
EXPORT_IDENTITY = f"export GIT_EDITOR=true {' '.join(map('='.join, IDENTITY.items()))}\n"


def run_on_host(directory, script, check=True):
    result = subprocess.run(
        ["sh", "-ec" if check else "-c", script],
        cwd=directory,
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        input="",
    )
    assert not check or result.returncode == 0, result.stderr
    return result.stdout


def run_in_jail(instance, script, **options):
    return instance.run_lever("run", "--quiet", "manager", "--", "sh", "-c", EXPORT_IDENTITY + script, **options)


def create_repository(directory):
    directory.mkdir(parents=True)
    run_on_host(directory, "git init -qb main; echo one > file; git add file; git commit -qm first")
