"""Carries what probes found about compute buffers over to settings that were not probed."""

from llamafit.memory.configuration import Configuration, ProbedGraph
from llamafit.memory.placement import DeviceRole


def compute_residual(config: Configuration, place: str, role: DeviceRole) -> int:
    """What to add to the formula's compute buffer, by the probe that was most like this."""

    def distance(graph: ProbedGraph) -> tuple[int, ...]:
        return (
            graph.pipelined != role.pipelined,
            graph.duties != _duties(role),
            graph.ubatch != config.ubatch,
            graph.cache._replace(context=0) != config.cache._replace(context=0),
            abs(graph.cache.context - config.cache.context),
        )

    # A pipeline may add gigabytes, which say nothing of the same cards without one.
    graphs = [
        graph
        for graph in reversed(config.correction.graphs)
        if graph.place == place and (role.pipelined or not graph.pipelined)
    ]
    nearest = min(graphs, key=distance, default=None)
    if not nearest:
        return 0
    if nearest.residual_bytes < 0 and nearest.duties != _duties(role):
        return 0  # another formula erred upwards there
    return nearest.residual_bytes * config.ubatch // nearest.ubatch


def probed_graph(config: Configuration, place: str, role: DeviceRole, residual: int) -> ProbedGraph:
    return ProbedGraph(place, role.pipelined, _duties(role), config.ubatch, config.cache, residual)


def _duties(role: DeviceRole) -> tuple[bool, ...]:
    copies = role.copied_bytes > 0, role.copies_cache, role.copies_output
    return role.lead, role.idle, role.output, *copies
