"""The parent transforms under which a task reads its nodes, and the check that they agree with their image's."""

from collections.abc import Collection, Iterable
from typing import Any

import slicer

from lungreg import InputError

from ..jobs import Job
from ..runs import findProducingRun

# Arguments that are defined on an image. Those that start with "fixed" or "moving" belong to that image.
_ATTACHED_ARGUMENTS = (
    "structures",
    "dose",
    "doses",
    "lobes",
    "points",
    "regions",
    "leftOblique",
    "rightOblique",
    "rightHorizontal",
)
_IMAGE_ARGUMENTS = ("moving", "planningCt", "ct", "phases")  # the first of these that a task has


def findPreviewTransforms(inputNodes: Iterable[Any]) -> set[Any]:
    """Return the transforms that earlier runs computed between two of `inputNodes`.

    Users apply one to view that result. A run on the same pair ignores it, and so replaces it.
    """
    nodes = set(inputNodes)
    return {
        transform
        for transform in slicer.util.getNodesByClass("vtkMRMLTransformNode")
        if transform.GetNodeReference(transform.GetFixedNodeReferenceRole()) in nodes
        and transform.GetNodeReference(transform.GetMovingNodeReferenceRole()) in nodes
        and findProducingRun(transform)
    }


def _getJobPreviewTransforms() -> set[Any]:
    job = Job.current
    if job is None or "transform" in job.arguments:  # a task that measures a transform reads the nodes as shown
        return set()
    return findPreviewTransforms(node for _name, node in job.listInputNodes())


def findProxy(sequence: Any) -> Any:
    """Return the node that shows the selected item of `sequence`; None without a browser."""
    browser = slicer.modules.sequences.logic().GetFirstBrowserNodeForSequenceNode(sequence)
    return browser and browser.GetProxyNode(sequence)


def listParents(node: Any, ignoredTransforms: Collection[Any] | None = None) -> list[Any]:
    """Return the transform nodes above `node`, innermost first; for a sequence, those above its proxy.

    The outermost is omitted if it is one of `ignoredTransforms`: by default, the current job's preview transforms.
    """
    parents: list[Any] = []
    node = findProxy(node) if node.IsA("vtkMRMLSequenceNode") else node
    while node and node.IsA("vtkMRMLTransformableNode") and (node := node.GetParentTransformNode()):
        parents.append(node)
    if not parents:
        return parents
    ignoredTransforms = _getJobPreviewTransforms() if ignoredTransforms is None else ignoredTransforms
    return parents[:-1] if parents[-1] in ignoredTransforms else parents


def _isInFrame(node: Any, image: Any) -> bool:
    """Return whether `node` has all parent transforms of `image`, or is known to be correct without them."""
    parents, imageParents = listParents(node, ()), listParents(image, ())
    if imageParents and not parents and (run := findProducingRun(node)) and image in run.listInputNodes():
        return True  # it was written in world space, and is refused as out of date if `image` has moved since
    if imageParents and imageParents[-1] in _getJobPreviewTransforms():
        if {node, image} <= set(findProducingRun(imageParents[-1]).listInputNodes()):  # type: ignore[union-attr]
            parents, imageParents = listParents(node), listParents(image)
    elif parents != listParents(node):  # the preview transform would be ignored, but `image` is not its moving image
        return not imageParents and _isMovingImage(image, parents[-1])
    return parents[len(parents) - len(imageParents) :] == imageParents


def _isMovingImage(image: Any, transform: Any) -> bool:
    return transform.GetNodeReference(transform.GetMovingNodeReferenceRole()) is image


def requireConsistentFrames(inputNodes: list[tuple[str, Any]]) -> None:
    """Raise InputError if contours, points or a dose among the (argument name, node) pairs lack their image's parents.

    Such a node may have been defined on the image as stored or as shown, and nothing records which.
    """
    names = {name for name, _node in inputNodes}
    for name, node in inputNodes:
        imageNames = [role for role in ("fixed", "moving") if name.startswith(role) and name != role]
        imageNames += [each for each in _IMAGE_ARGUMENTS if name in _ATTACHED_ARGUMENTS and each in names]
        images = [image for each, image in inputNodes if each in imageNames[:1]]
        if not images or any(_isInFrame(node, image) for image in images):
            continue
        image = images[0].GetName()
        if parents := listParents(images[0], ()):
            raise InputError(
                f"{image} is under the transform {parents[0].GetName()}, but {node.GetName()} is not; apply that "
                f"transform to {node.GetName()} too, or, if it was made on the transformed image, harden the "
                f"transform on {image}."
            )
        raise InputError(
            f"{node.GetName()} is under an earlier result's transform, which this run ignores, but belongs to "
            f"{image}; harden that transform on it."
        )
