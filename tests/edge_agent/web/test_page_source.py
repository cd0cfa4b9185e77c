from manual import ROOT
from support import program, run

BIOME = "@biomejs/biome@2.6.12"
TYPESCRIPT = "typescript@7.1.2"


def test_the_javascript_and_styles_pass_the_linter_and_are_formatted():
    said = run(
        program("npx"), "--yes", "--prefer-offline", BIOME, "ci", "--error-on-warnings", cwd=ROOT
    )
    assert "Checked 0 files" not in said.stdout


def test_the_javascript_passes_the_type_checker():
    """It takes Cornerstone's types from the packages that the build installed."""
    command = program("npx"), "--yes", "--prefer-offline", "--package", TYPESCRIPT, "tsc"
    assert "reading/pane.js" in run(*command, "--listFiles", cwd=ROOT).stdout
