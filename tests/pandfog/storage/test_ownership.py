from concurrent.futures import ThreadPoolExecutor

from pandfog.storage.ownership import require_writable, write_output


def test_commands_that_start_together_can_share_a_new_parent_folder(tmp_path):
    def command(folder):
        require_writable(folder)
        require_writable(folder.parent)
        write_output(folder / "page.html", b"page")

    folders = [tmp_path / str(run) / "out" / name for run in range(40) for name in "abcd"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(command, folders))
    assert all((folder / "page.html").read_bytes() == b"page" for folder in folders)
