"""How `lever status` reports config edits that are not yet active."""


def test_status_warns_until_edits_are_reloaded_or_undone(lever, make_instance):
    instance = make_instance().up()
    main, extra = instance.root / "lever.yaml", instance.root / "lever.d/more.yaml"
    original = main.read_text()

    def has_warning():
        return "run `lever reload`" in lever("--config", instance.root, "status").out

    assert not has_warning()
    main.write_text(original + "\nnot: [yaml")
    assert has_warning()
    main.write_bytes(b"\xff")
    assert has_warning()
    main.write_text(original)
    assert not has_warning()

    extra.parent.mkdir(exist_ok=True)
    extra.write_text("workers: [{name: clerk}]")
    assert has_warning()
    lever("--config", instance.root, "reload")
    assert not has_warning()
    extra.unlink()
    assert has_warning()
