"""Asks for more than its cluster has, which makes that grow:

muster ray run --nodes 1:2 -- python grow.py
"""

import ray

ray.init()
group = ray.util.placement_group([{"CPU": 1}, {"CPU": 1}], strategy="STRICT_SPREAD")
ray.get(group.ready())
print(sum(node["Alive"] for node in ray.nodes()), "nodes")
