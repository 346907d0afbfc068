"""The least role that may use each route, by the route's name. A route that is not here is for nobody.

A member changes only what they own. The use cases see to that, since they have the row in hand.
"""

from fastapi import Depends, Request

from normlab.errors import Forbidden
from normlab.schema.team import Role
from normlab.web.access import OPEN_PATHS, caller_of
from normlab.web.proxy import route_path

_ROUTES: dict[Role, str] = {
    "viewer": """
        list_experiments get_experiment get_summary list_runs get_run follow_run follow_activity
        get_curves get_metrics list_statistics get_statistics get_activations get_diagnosis get_evaluation
        get_confusion_matrix get_sparse_confusion_matrix get_network get_logs
        list_checkpoints download_checkpoint_file list_predictions get_prediction download_prediction
        list_datasets get_dataset preview_dataset download_split list_models get_model
        list_published get_published download_published
        download_code list_outputs download_output
        list_workers get_prometheus_metrics
        list_trash show_trash get_me list_tokens add_token revoke_token
        show_experiments show_experiment show_runs show_run show_comparison find_deleted
        show_datasets show_dataset show_models show_model show_workers show_account show_api_docs
    """,
    "member": """
        submit_experiment validate_experiment compare_norms update_experiment cancel_experiment
        delete_experiment update_run cancel_run pause_run resume_run rerun continue_run delete_run
        start_prediction cancel_prediction delete_prediction start_tracking report_events upload_weights
        publish roll_back unpublish start_published_prediction predict_directly generate_text export_onnx
        add_dataset delete_dataset add_model delete_model restore_from_trash purge_from_trash empty_trash
        train_default show_new_experiment write_spec preview_spec upload_code
    """,
    "admin": "list_users add_user update_user remove_user read_audit_log",
}
GRANTS = {name: role for role, names in _ROUTES.items() for name in names.split()}


async def _require_grant(request: Request) -> None:
    if route_path(request.scope) in OPEN_PATHS:
        return
    caller, needed = caller_of(request), GRANTS.get(request.scope["route"].name)
    if caller is None or needed is None:
        raise Forbidden("No role has been granted this route.")
    if not caller.is_at_least(needed):
        raise Forbidden(f"That takes the role {needed}, and {caller.name} is a {caller.role}.")


ONLY_AS_GRANTED = Depends(_require_grant)
