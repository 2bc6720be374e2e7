"""Order, packing, dealing and state, as pure functions of metadata.

Every rank computes the same plan alone. A saved state is a place in a plan, so any change to
which row comes where needs a new `state.PLAN_VERSION`, with the old plan kept for old states.
"""
