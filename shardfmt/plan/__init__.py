"""Order, packing, dealing and state, as pure functions of metadata.

Every rank computes the same plan alone. A saved state is a place in a plan, so any change to which
row comes where needs a new `state.PLAN_VERSION`, with the old plan kept for old states.

The modules share these words:

- A *piece* is a whole sample, or a part of one that was cut to fit a row.
- A *pass* goes once over one dataset. A *pool* is the group of runs from which a few windows are
  drawn, and a *slot* is a window in its place in a pass.
- A *position* is a row's place in an epoch's list. A *turn* is its place in the order of delivery,
  or in the series of rows that one source gives.
- A *recipe* is what decides the rows: the sources, their weights, the layout and the order. A
  *cluster* is what shares them out: the ranks, batch size, tail and lanes.
- A *leg* is a stretch of training under one recipe, and a *stint* is a stretch of a leg on one
  cluster.
"""
