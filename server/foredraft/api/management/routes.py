"""Every management route."""

from foredraft.api.management import (
    checkpoints,
    deleting,
    loading,
    planning,
    pulling,
    recipes,
    stats,
)

ROUTERS = (
    loading.router,
    pulling.router,
    deleting.router,
    planning.router,
    recipes.router,
    checkpoints.router,
    stats.router,
)
