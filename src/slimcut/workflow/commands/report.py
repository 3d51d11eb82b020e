"""Make the page, plots and tables again, from the folder's JSON alone."""

from pathlib import Path

from slimcut.report.files import REPORT_FILES, read_run, write_report
from slimcut.workflow.rundir.folder import RunFolder, require_replaceable
from slimcut.workflow.rundir.journal import Journal


def report(path: Path) -> dict[str, str]:
    folder = RunFolder(path, ())
    read_run(folder.root)
    with Journal(folder.journal, 0).borrowed():
        require_replaceable((folder.root / name for name in REPORT_FILES), overwrite=True)
        write_report(folder.root, folder.write)
    return {"file": str(folder.root / "report.html")}
