"""CIF and POSCAR files to periodic graphs."""
