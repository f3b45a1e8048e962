"""The flags for drafts reach the model."""


def test_a_draft_model_saves_passes_and_changes_no_text(cli, checkpoint):
    command = ["generate", "hello", "--max-tokens", 12, "--json"]
    drafted = cli(*command, "--draft-model", checkpoint, "--draft-tokens", 3).json
    assert drafted["text"] == cli(*command).json["text"]
    assert drafted["usage"]["forward_passes"] == 3


def test_a_draft_model_that_is_not_there_is_named(cli):
    assert cli("generate", "hello", "--draft-model", "./absent").refused("draft model", "absent")
