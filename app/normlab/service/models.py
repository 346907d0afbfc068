"""The pretrained models of a service: adding, finding and listing them."""

import shutil
from typing import BinaryIO

from sqlalchemy import select
from sqlalchemy.orm import Session

from normlab.errors import Invalid
from normlab.limits import setting_name
from normlab.pretrained import weights
from normlab.pretrained.child import in_timm_layout, trace_in_child
from normlab.pretrained.description import Model, ModelOptions
from normlab.pretrained.extra import require_timm
from normlab.records import WEIGHTS_FILE
from normlab.service import named, quotas
from normlab.service.context import Service
from normlab.service.scratch import scratch_folder
from normlab.service.store import tables
from normlab.service.store.files import describe_files
from normlab.service.store.paging import ANY_ORIGIN, Origin
from normlab.spec.architecture import Architecture


def find(session: Session, name: str) -> tables.Model:
    return named.find(session, tables.Model, name)


def describe(row: tables.Model) -> Model:
    architecture = row.architecture
    return Model(
        name=row.name,
        architecture=architecture.name,
        image_size=architecture.image_size,
        mean=list(architecture.mean),
        std=list(architecture.std),
        parameter_count=architecture.backbone_parameter_count,
        batch_norms=len(architecture.batch_norms),
        has_trained_statistics=row.has_trained_statistics,
        size=row.size,
        content_hash=row.content_hash,
        owner=row.owner,
        created_at=row.created_at,
        damaged=row.damaged,
    )


def list_models(
    session: Session, limit: int, after: str | None, origin: Origin = ANY_ORIGIN
) -> tuple[list[Model], str | None]:
    rows, next_name = named.read_page(session, tables.Model, limit, after, origin)
    return [describe(row) for row in rows], next_name


def add(service: Service, name: str, upload: BinaryIO, described: ModelOptions | Architecture) -> Model:
    """What the client has not traced and converted is traced and converted here, which needs timm."""
    named.require_free(service.database, tables.Model, name)
    with scratch_folder(service.settings) as scratch:
        path = scratch / "model" / WEIGHTS_FILE
        path.parent.mkdir()
        with path.open("wb") as file:
            shutil.copyfileobj(upload, file)
        quotas.require_room(service, path.stat().st_size)
        weights.check_format(path)
        is_from_client = isinstance(described, Architecture)
        if isinstance(described, ModelOptions):
            require_timm("for the service, or on your own machine and use `normlab models add`")
            described = trace_in_child(described)
        if (count := described.backbone_parameter_count) > (limit := service.settings.max_parameters):
            message = f"has {count:,} parameters, and may have {limit:,} ({setting_name('max_parameters')})"
            raise Invalid.at("architecture", message)
        if not is_from_client:
            with in_timm_layout(path, described) as fitting:
                shutil.move(fitting, path)
        weights.check_fit(path, described)
        (stored,) = describe_files(path.parent)
        row = tables.Model(
            name=name,
            content_hash=stored.sha256,
            size=stored.size,
            has_trained_statistics=weights.has_trained_statistics(path),
            architecture=described,
        )
        return describe(named.store(service.database, service.storage, service.caller, row, path.parent))


def experiments_using(session: Session, name: str, limit: int) -> list[tuple[int, str]]:
    """The id and name of the newest."""
    experiment = tables.Experiment
    query = select(experiment.id, experiment.name).where(
        experiment.runs.any(tables.Run.source.has(model=name))
    )
    return [(row.id, row.name) for row in session.execute(query.order_by(experiment.id.desc()).limit(limit))]
