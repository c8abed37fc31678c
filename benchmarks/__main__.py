import argparse
import os

import django


def main() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.settings"
    django.setup()
    from benchmarks import (
        carts,
        contended,
        editing,
        floors,
        once,
        operations,
        others,
        report,
        rows,
        shop,
        uncontended,
        versions,
        web,
    )

    sections = {
        section.__name__: section
        for section in (
            uncontended.locks,
            contended.hand_overs,
            contended.long_queues,
            uncontended.transactions,
            floors.floors,
            uncontended.fences,
            uncontended.asynchronous,
            uncontended.bystanders,
            rows.hot_row,
            rows.interfaces,
            versions.versioned_rows,
            versions.versioned_batches,
            web.web_checkouts,
            shop.checkouts,
            shop.transfers,
            shop.large_tables,
            editing.admin_pages,
            carts.carts,
            carts.async_carts,
            carts.upkeep,
            once.tasks,
            operations.dashboard,
            others.views,
            others.listings,
            others.outages,
            others.modes,
            others.round_trips,
        )
    }
    parser = argparse.ArgumentParser(prog="make bench")
    parser.add_argument("sections", nargs="*", help=f"all, or some of {list(sections)}")
    parser.add_argument("--save", action="store_true", help="update the manual")
    options = parser.parse_args()
    if unknown := set(options.sections) - sections.keys():
        parser.error(f"no such section: {unknown}")
    for name in options.sections or sections:
        results = list(sections[name]())
        report.show(sections[name].__doc__ or name, results)
        if options.save:
            report.save(name, results)


if __name__ == "__main__":
    main()
