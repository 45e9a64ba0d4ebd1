"""Snapshots, diffs and undo on real directories and a real git, with a shell script in place of the jail."""

import contextlib
import os
import random
import stat
import subprocess
import tempfile
import time

import pytest

from lever.common.errors import LeverError
from lever.common.limits import runs as limits
from lever.sandbox.jail.snapshots.patch import iter_patch_lines, write_raw_patch
from lever.sandbox.jail.snapshots.recorder import record_baseline, record_changes
from lever.sandbox.jail.snapshots.recorder_settings import RecorderSettings, save_settings
from lever.sandbox.jail.snapshots.run_changes import open_run_changes
from lever.sandbox.jail.snapshots.undo import apply_undo, plan_undo
from lever.store import run_history
from lever.store.run_history import RunHistory, RunRecord, generate_run_id, open_agent_directory
from lever.store.state_paths import StatePaths
from tests.support.programs import require_program


class Workspace:
    def __init__(self, root):
        self.path, self.state_paths = root / "workspace", StatePaths(root / "state")
        self.history = RunHistory(self.state_paths)
        self.path.mkdir()

    def run_shell(self, script):
        subprocess.run(["sh", "-ec", script], cwd=self.path, check=True)

    @contextlib.contextmanager
    def record_run(self, has_final_snapshot=True):
        path = str(self.path)
        record = RunRecord(generate_run_id(), "agent", "sh", path, path, time.time())
        directory = self.history.get_directory(record.id).path
        settings = RecorderSettings(str(require_program("git")), str(self.state_paths.state_directory), path, path, [])
        with self.history.begin_run(record), open_agent_directory(record, path) as root_fd:
            save_settings(directory, settings)
            baseline = record_baseline(settings, directory, root_fd)
            yield record
            if has_final_snapshot:
                record_changes(settings, directory, root_fd, baseline)

    def record_script(self, script, **options):
        with self.record_run(**options) as record:
            self.run_shell(script)
        return record

    def load_change_set(self, record):
        with open_run_changes(self.state_paths, record) as run_changes:
            return run_changes.change_set

    def list_statuses(self, record):
        return {change.path: change.status for change in self.load_change_set(record).changes if change.status}

    def render_patch(self, record):
        with open_run_changes(self.state_paths, record) as run_changes, tempfile.TemporaryFile() as raw_patch:
            write_raw_patch(run_changes.repository, run_changes.change_set.changes, raw_patch)
            return list(iter_patch_lines(run_changes.change_set.changes, raw_patch))

    def undo_run(self, record, *paths):
        plan = plan_undo(self.state_paths, record, paths)
        return apply_undo(self.state_paths, record, plan), plan.skipped

    def read_tree(self):
        tree = {}
        for directory, directory_names, file_names in os.walk(self.path):
            for path in (os.path.join(directory, name) for name in (*directory_names, *file_names)):
                mode, content = os.lstat(path).st_mode, None
                if stat.S_ISREG(mode):
                    with open(path, "rb") as file:
                        content = file.read()
                tree[os.path.relpath(path, self.path)] = mode, os.readlink(path) if stat.S_ISLNK(mode) else content
        return tree


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def test_changes_cover_content_modes_symlinks_and_nested_repositories(workspace):
    workspace.run_shell("git init -q nested; for name in edited mode gone touched nested/a; do echo 1 > $name; done")
    record = workspace.record_script(
        "echo 2 > edited; chmod 600 mode; rm gone; touch touched; echo 2 > nested/a; ln -s edited link; mkdir empty"
    )
    modified = dict.fromkeys(["edited", "mode", "nested/a"], "modified")
    assert workspace.list_statuses(record) == {**modified, "gone": "deleted", "link": "added"}
    assert list(workspace.load_change_set(record).left_out) == ["nested/.git"]


@pytest.mark.parametrize(
    "concealment",
    [
        "echo '*' > .gitignore",
        "touch src/CACHEDIR.TAG",
        "touch -r reference src/a",
        "echo '* -diff' > .gitattributes",
    ],
)
def test_run_cannot_conceal_an_edit(workspace, concealment):
    workspace.run_shell("mkdir src; echo 1 > src/a; touch -r src/a reference; sleep 0.05")
    assert "+2" in workspace.render_patch(workspace.record_script(f"echo 2 > src/a; {concealment}"))


def test_workspace_attributes_and_filters_are_not_applied(workspace, tmp_path):
    workspace.run_shell(
        f"git init -q; git config filter.x.clean 'touch {tmp_path}/ran'\n"
        f"git config core.fsmonitor 'touch {tmp_path}/ran'\n"
        "echo '* text eol=lf filter=x' > .gitattributes; printf 'one\\r\\n' > a"
    )
    workspace.undo_run(workspace.record_script("echo two > a"))
    assert (workspace.path / "a").read_bytes() == b"one\r\n"
    assert not (tmp_path / "ran").exists()


def test_generated_directories_are_left_out_and_named(workspace):
    workspace.run_shell("mkdir node_modules .venv; touch .venv/pyvenv.cfg pom.xml")
    record = workspace.record_script("mkdir target; touch node_modules/a .venv/b target/c; rm .venv/pyvenv.cfg")
    assert workspace.list_statuses(record) == {}
    assert list(workspace.load_change_set(record).left_out) == [".venv", "node_modules", "target"]


def test_deep_nesting_is_left_out_without_losing_other_changes(workspace):
    record = workspace.record_script(f"mkdir -p {'d/' * 150}; touch a")
    assert workspace.list_statuses(record) == {"a": "added"}
    assert "levels deep" in str(workspace.load_change_set(record).left_out)


def test_patch_has_hunks_modes_and_binary_notices(workspace):
    workspace.run_shell("umask 022; printf 'one\\ntwo\\n' > a; echo x > b; printf '\\0a' > c")
    record = workspace.record_script("printf 'one\\ndiff --git a/2 \\n' > a; chmod 755 b; printf '\\0b' > c")
    assert workspace.render_patch(record) == [
        *("diff --git a/a b/a", "--- a/a", "+++ b/a", "@@ -1,2 +1,2 @@", " one", "-two", "+diff --git a/2 "),
        *("diff --git a/b b/b", "old mode 100644", "new mode 100755"),
        *("diff --git a/c b/c", "Binary files differ"),
    ]


def mutate_tree(root, generator):
    names = ["a", "b", "-c d\n", os.fsdecode(b"\xff")]
    for _ in range(25):
        path = root
        for _ in range(generator.randint(1, 3)):
            if path.is_symlink() or not path.is_dir():
                break
            path /= generator.choice(names)
        action = generator.choice(["write", "write", "mkdir", "mkdir", "symlink", "remove", "chmod"])
        if action == "chmod":
            if path.exists() and not path.is_symlink():
                path.chmod(generator.choice([0o700, 0o755, 0o775]))
            continue
        subprocess.run(["rm", "-rf", path], check=True)
        if action == "write":
            path.write_bytes(generator.randbytes(generator.randrange(20)))
        elif action == "mkdir":
            path.mkdir()
        elif action == "symlink":
            path.symlink_to(generator.choice(names))


@pytest.mark.parametrize("seed", range(8))
def test_undo_restores_any_tree_and_can_be_undone(workspace, seed):
    generator = random.Random(seed)
    mutate_tree(workspace.path, generator)
    tree_before = workspace.read_tree()
    with workspace.record_run() as record:
        mutate_tree(workspace.path, generator)
    tree_after = workspace.read_tree()

    undo_record, skipped = workspace.undo_run(record)
    assert (workspace.read_tree(), skipped) == (tree_before, {})
    assert (workspace.undo_run(undo_record)[1], workspace.read_tree()) == ({}, tree_after)


def test_undo_keeps_later_edits(workspace):
    workspace.run_shell("echo 1 > edited; echo 1 > deleted; echo 1 > other")
    record = workspace.record_script("echo 2 > edited; rm deleted; mkdir new; echo 2 > new/a; echo 2 > other")
    workspace.run_shell("for name in edited deleted new/a; do echo owner > $name; done")
    assert set(workspace.undo_run(record)[1]) == {"edited", "deleted", "new/a"}
    contents = {path: content for path, (_, content) in workspace.read_tree().items() if content}
    assert contents == {**dict.fromkeys(["edited", "deleted", "new/a"], b"owner\n"), "other": b"1\n"}


def test_undo_keeps_an_edit_made_during_confirmation(workspace):
    record = workspace.record_script("echo 1 > a")
    plan = plan_undo(workspace.state_paths, record, [])
    workspace.run_shell("echo 2 > a")
    assert apply_undo(workspace.state_paths, record, plan).change_count == 0
    assert (workspace.path / "a").read_text() == "2\n"


def test_undo_of_one_path_restores_its_directories_only(workspace):
    workspace.run_shell("mkdir -p src/lib; echo 1 > src/lib/a; echo 1 > src/b")
    workspace.undo_run(workspace.record_script("rm -r src; touch added"), "src/lib/a")
    assert set(workspace.read_tree()) == {"src", "src/lib", "src/lib/a", "added"}


@pytest.mark.parametrize("is_made_by_run", [True, False])
def test_symlink_to_outside_is_never_followed(workspace, tmp_path, is_made_by_run):
    outside = tmp_path / "outside"
    workspace.run_shell(f"mkdir src {outside}; echo 1 > src/a; echo private > {outside}/b")
    link_script = f"rm -r src; ln -s {outside} src; ln -s {outside}/b file"
    record = workspace.record_script(link_script if is_made_by_run else "rm src/a")
    if not is_made_by_run:
        workspace.run_shell(link_script)
    assert "+private" not in workspace.render_patch(record)
    assert list(workspace.undo_run(record)[1]) == ([] if is_made_by_run else ["src/a"])
    assert os.listdir(outside) == ["b"]


def test_undo_does_not_write_through_a_hard_link(workspace, tmp_path):
    workspace.run_shell(f"echo 1 > a; echo private > {tmp_path}/outside")
    workspace.undo_run(workspace.record_script(f"ln -f {tmp_path}/outside a"))
    assert ((workspace.path / "a").read_text(), (tmp_path / "outside").read_text()) == ("1\n", "private\n")


def test_large_file_is_reported_and_restored_only_if_its_earlier_content_was_stored(workspace, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SNAPSHOT_FILE_BYTES", 100)
    workspace.run_shell("seq 100 > large; seq 100 > unchanged; echo 1 > small")
    record = workspace.record_script("echo 1 > large; seq 200 > small")
    assert workspace.list_statuses(record) == {"large": "modified", "small": "modified"}
    undo_record, skipped = workspace.undo_run(record)
    assert (list(skipped), (workspace.path / "small").read_text()) == (["large"], "1\n")
    workspace.undo_run(undo_record)
    assert (workspace.path / "small").read_text().endswith("200\n")


def test_without_final_snapshot_only_deleted_files_are_restored(workspace):
    workspace.run_shell("echo 1 > a; echo 1 > b")
    record = workspace.record_script("rm a; echo 2 > b", has_final_snapshot=False)
    assert list(workspace.undo_run(record)[1]) == ["b"]
    assert [(workspace.path / name).read_text() for name in "ab"] == ["1\n", "2\n"]


def test_undo_does_not_rearm_a_disarmed_file(workspace):
    workspace.run_shell("touch .envrc notes")
    record = workspace.record_script("mv .envrc .envrc.lever-disarmed; mv notes notes.lever-disarmed")
    assert list(workspace.undo_run(record)[1]) == [".envrc"]
    assert set(workspace.read_tree()) == {"notes"}


def test_compaction_keeps_retained_runs_restorable(workspace, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SNAPSHOT_PACKS", 2)
    records = [workspace.record_script(f"echo {index} > a") for index in range(4)]
    assert len(list(workspace.state_paths.state_directory.rglob("*.pack"))) <= 2
    for record in reversed(records[1:]):
        workspace.undo_run(record)
    assert (workspace.path / "a").read_text() == "0\n"


def test_oldest_changes_expire_past_the_size_limit(workspace, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SNAPSHOT_PACKS", 0)
    monkeypatch.setattr(limits, "MAX_RETAINED_CONTENT_BYTES", 10)
    older, newer = (workspace.record_script(f"seq {count} > a") for count in (100, 200))
    assert workspace.list_statuses(newer) == {"a": "modified"}
    with pytest.raises(LeverError, match="expired"):
        workspace.list_statuses(older)


def test_history_deletes_the_oldest_finished_runs(workspace, monkeypatch):
    monkeypatch.setattr(run_history, "MAX_RETAINED_RUNS", 1)
    with workspace.record_run() as active:
        finished = [workspace.record_script("sleep 0.02") for _ in range(3)]
        assert workspace.history.list_records() == [finished[2], finished[1], active]
