"""Remedies for a model that was trained in the user's own loop: what to change in their code."""

from normlab.diagnosis.measurements import Measurements
from normlab.diagnosis.rules import remedies
from normlab.diagnosis.rules.remedies import Advice, Remedy, listed


def advise(measured: Measurements, remedy: Remedy) -> Advice:
    return Advice(_words(measured, remedy))


def _words(measured: Measurements, remedy: Remedy) -> str:
    layers = remedy.layers
    match remedy.action:
        case "recalibrate":
            return "To fix this model, call normlab.recalibrate(model, train_loader)."
        case "raise_momentum" | "restart_variance":
            momentum = max(remedies.higher_momenta(layers).values(), default=None)
            build = f"Build the norms with momentum={momentum:g}, or train" if momentum else "Train"
            return f"{build} for longer."
        case "lower_momentum":
            return _lower_momentum(remedy)
        case "catch_up" if not layers[0].averaging.updates:
            return "Average or copy the buffers along with the weights, and train after model.train()."
        case "catch_up":
            slow = "Build the norms with momentum=0.1. " if 0 < layers[0].averaging.momentum < 0.05 else ""
            return (
                f"{slow}Let the learning rate fall towards 0, and if you average or copy weights, measure "
                "the statistics again afterwards."
            )
        case "drop_last_batch":
            return "Pass drop_last=True to the training DataLoader."
        case "remove_dropout":
            names = listed(name for layer in layers for name in layer.dropouts)
            return f"Move the dropout ({names}) after the last norm, or remove it."
        case "shuffle":
            return (
                "Pass shuffle=True to the training DataLoader, or let its sampler mix the classes and "
                "sources in every batch. Kinds that must stay apart, such as real and generated, each need "
                "norms of their own, or GroupNorm."
            )
        case "enlarge_batches":
            renorm = " To keep batch norm, normlab_kernels' renorm=True wins back a part of the loss."
            return (
                "Raise the DataLoader's batch_size: accumulating gradients does not help, since each "
                "forward pass is normalized by itself. Or use SyncBatchNorm across GPUs, keep pretrained "
                "norms in eval mode while you train, or use GroupNorm."
            ) + renorm * remedies.renorm_helps(layers)
        case "normalize_each_sample":
            return (
                "Replace these norms with InstanceNorm(affine=True, track_running_stats=False), which takes "
                "the same weight and bias, or train with larger batches."
            )
        case "track_variance":
            return "Build the layer with track_variance=True."
        case "revive_channels":
            return "Lower the optimizer's weight_decay, give the norms none, or lower its lr." * bool(layers)
        case "lower_learning_rate":
            return "Go back to an earlier checkpoint, and lower the optimizer's lr or clip the gradients."
        case "match_splits":
            return (
                "Check that both loaders resize, crop and scale their inputs alike. If the validation data "
                "is what the model will be given, report.repaired(adapt=True) takes its statistics."
            )
        case "guard_against_overflow":
            return "To prevent it, use bfloat16 rather than float16, and check the inputs for NaN."
        case "unshare_layer":
            return f"Replace {layers[0].layer} by a norm for each place or time step, or by LayerNorm."
        case "obey_eval_mode":
            return (
                "Pass training=self.training to F.dropout, create nn.Dropout in __init__ rather than in "
                "forward, and give scaled_dot_product_attention dropout_p=0 in eval mode."
                if "without_dropout" in measured.scores
                else "Unless that is meant, draw them only if self.training."
            )
        case "keep_statistics":
            return _keep_statistics(measured)
        case "help_it_learn":
            return (
                "Check the optimizer's lr, and that the labels belong to their inputs. A deep post-norm "
                "transformer also needs a warm-up."
            )


def _lower_momentum(remedy: Remedy) -> str:
    layer = remedy.layers[0]
    momentum = layer.averaging.momentum
    if remedies.looks_like_keras(layer):
        return (
            f"Did momentum={momentum:g} come from Keras or TensorFlow? There it weights the old value, so "
            f"in PyTorch the same layer has momentum={1 - momentum:.3g}."
        )
    wanted = min(remedies.lower_momenta(remedy.layers).values(), default=None)
    return f"Build the norms with momentum={wanted:g}." if wanted else "Train with larger batches."


def _keep_statistics(measured: Measurements) -> str:
    dependence = measured.batch_dependence
    if dependence is None or not dependence.places:
        return (
            "Unless that is meant, keep running averages of whatever it takes over the batch, as "
            "nn.BatchNorm does, or use a norm that needs no batch."
        )
    if dependence.stays_in_train_mode:
        return f"Let eval() reach {listed(dependence.places)}: look for an override of train()."
    return f"Build {listed(dependence.places)} with track_running_stats=True."
