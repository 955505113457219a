from quick import (  # noqa: F401
    earlier_tests_objects_are_not_searched,
    quick_random_numbers,
    shared_programs,
)
