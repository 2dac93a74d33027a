cmake_minimum_required(VERSION 3.18)
project(hpcdl LANGUAGES CXX)
install(DIRECTORY slurm_templates modulefiles DESTINATION hpcdl)
