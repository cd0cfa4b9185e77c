from manual import ROOT
from support import program, run

BIOME = "@biomejs/biome@2.6.12"


def test_the_javascript_and_styles_pass_the_linter_and_are_formatted():
    said = run(
        program("npx"), "--yes", "--prefer-offline", BIOME, "ci", "--error-on-warnings", cwd=ROOT
    )
    assert "Checked 0 files" not in said.stdout
