"""What can be said of a load beforehand. It is native code on a user's files, and may abort."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from foredraft.contracts.gguf_header import read_model_header
from foredraft.contracts.model import ModelSpec
from foredraft.contracts.placement import Placement
from foredraft.llama import kernels, library
from foredraft.llama.devices import declare_static_width, list_devices
from foredraft.llama.kernels import KernelStatus
from foredraft.loading.drafters.selection import checked_dry_runs
from foredraft.loading.fit.budget import reclaimed
from foredraft.loading.fit.offload import draft_offload, target_offload
from foredraft.loading.fit.planner import LoadPlan, plan_load
from foredraft.loading.measure.expert_cache import after_trial, trial_record
from foredraft.loading.measure.records import Disturbance
from foredraft.loading.self_test import pinned_weights_fault
from foredraft.loading.static_runner import needs_static_shapes, static_width
from foredraft.sampling.plugins import check_processors


def prepare(
    spec: ModelSpec, reclaim: Sequence[Placement] = (), watch: Disturbance | None = None
) -> tuple[LoadPlan, KernelStatus]:
    """Chooses the kernels, which decide how the CPU's weights are stored, and then the plan."""
    options = spec.recipe.recipe_options
    check_processors(spec.recipe.sampling)
    declare_static_width(static_width(options))
    if options.kernels == "stock" and not options.batch_invariant:
        status = KernelStatus(False, "stock", "the recipe asks for them")
    else:
        library.initialize()
        status = kernels.activate(invariant=bool(options.batch_invariant))
    present = reclaimed(list_devices(options.rpc_servers), reclaim)
    # Foredraft's kernels are faster with flash attention, and batch invariant only with it.
    tunes = options.flash_attn is None and not options.batch_invariant and not status.active
    plan = plan_load(spec, present, tunes_flash_attn=tunes)
    host = next(device for device in present if device.kind == "cpu")
    computes = status.active and not plan.settings.asynchronous
    if computes and (fault := pinned_weights_fault(host, plan.layout.devices)):
        kernels.deactivate()
        status = KernelStatus(False, "stock", f"the self-check failed on {fault} in pinned memory")
        notes = (*spec.notes, f"llama.cpp's own CPU kernels run, since {status.reason}.")
        plan = plan_load(replace(spec, notes=notes), present, tunes_flash_attn=False)
    if plan.without_expert_cache and (trial := trial_record(spec, plan, status.name).read(watch)):
        plan = after_trial(plan, trial)
    return plan, status


def check_spec(spec: ModelSpec) -> None:
    """Raises what a load would, whatever memory is free."""
    options = spec.recipe.recipe_options
    check_processors(spec.recipe.sampling)
    declare_static_width(static_width(options))
    present, static = list_devices(), bool(options.static_shapes)
    # A server takes one client at a time, and the model that is about to go may be that client.
    if not options.rpc_servers:
        config = target_offload(
            options, present, read_model_header(spec.main_path).tensor_bytes, []
        )
        draft_offload(spec.recipe, present, config)
        static = needs_static_shapes(options, config.devices)
    with closing(checked_dry_runs(spec, [], static=static)) as runs:
        for adapter in spec.lora:
            runs.target.model.add_adapter(adapter)
        if spec.mmproj_path:
            # It loads mtmd, which a build of the bindings may lack.
            from foredraft.llama.projector import Projector

            Projector(spec.mmproj_path, runs.target.model, b"", threads=1, device=None)


def plan(spec: ModelSpec, reclaim: Sequence[Placement] = ()) -> Placement:
    return prepare(spec, reclaim)[0].placement
