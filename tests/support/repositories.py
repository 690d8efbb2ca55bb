"""Local git repositories, to serve as sources."""

import subprocess

AUTHOR = (
    "-c",
    "user.name=Somebody",
    "-c",
    "user.email=somebody@example.invalid",
    "-c",
    "commit.gpgsign=false",
)


def git(folder, *words):
    return subprocess.check_output(["git", "-C", folder, *AUTHOR, *words], text=True).strip()


def commit(folder, files):
    """Write these files, or delete those that are None, and return the new commit."""
    if not folder.exists():
        folder.mkdir()
        git(folder, "init", "--quiet")
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            (folder / name).unlink()
        else:
            (folder / name).write_text(text)
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", "--message=Change")
    return git(folder, "rev-parse", "HEAD")
