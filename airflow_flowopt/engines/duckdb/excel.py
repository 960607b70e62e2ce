"""What reading and writing workbooks have in common."""

from importlib.util import find_spec

from airflow_flowopt.model.errors import FlowError

RETURN = "_x000D_"
"""How a workbook spells a carriage return, which XML would turn into a line feed."""


def require_openpyxl() -> None:
    if find_spec("openpyxl") is None:
        raise FlowError("Workbooks need the extra 'xlsx': pip install 'airflow-flowopt[xlsx]'")
