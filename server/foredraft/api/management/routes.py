"""Every management route."""

from foredraft.api.management import loading, pulling, recipes, stats

ROUTERS = (loading.router, pulling.router, recipes.router, stats.router)
