"""MLflow's own server, with one more page, through which `cbm ui` sends the browser.

MLflow starts in a mode for language models, which hides the runs, and returns to it at every click. Only the browser's
storage changes that, and only a page on MLflow's own address can write there.
"""

from mlflow.server.fastapi_app import app
from starlette.requests import Request
from starlette.responses import HTMLResponse
from starlette.routing import Route

from cbm_distributed.tracking.session import START_PAGE

PAGE = """<!doctype html><title>MLflow</title><script>
try {
  localStorage.setItem("mlflow.workflowType_v1", '"machine_learning"');
  localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");  // its panel would cover the metrics
} finally {
  location.replace("/" + location.hash);
}
</script>"""


def _start_page(request: Request) -> HTMLResponse:
    """Return the page that selects MLflow's mode for runs, and then opens the address after the `#`."""
    return HTMLResponse(PAGE)


app.router.routes.insert(0, Route(START_PAGE, _start_page))  # MLflow's last route takes every path
