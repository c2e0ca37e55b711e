// The heat equation on a square grid, by implicit steps with one of PETSc's solvers: heat WIDTH STEPS [PETSc's options].
// It prints the norm of the last temperatures.
#include <petscdmda.h>
#include <petscksp.h>

static PetscErrorCode assemble(DM grid, Mat matrix, PetscInt width) {
    const PetscScalar diffusion = 50;
    PetscInt left, bottom, columns, rows;
    PetscCall(DMDAGetCorners(grid, &left, &bottom, NULL, &columns, &rows, NULL));
    for (PetscInt j = bottom; j < bottom + rows; j++) {
        for (PetscInt i = left; i < left + columns; i++) {
            MatStencil point = {.i = i, .j = j};
            MatStencil around[] = {{.i = i - 1, .j = j}, {.i = i + 1, .j = j}, {.i = i, .j = j - 1}, {.i = i, .j = j + 1}};
            PetscScalar own = 1 + 4 * diffusion, other = -diffusion;
            PetscCall(MatSetValuesStencil(matrix, 1, &point, 1, &point, &own, INSERT_VALUES));
            for (int side = 0; side < 4; side++) {
                MatStencil *next = &around[side];
                if (next->i >= 0 && next->i < width && next->j >= 0 && next->j < width)
                    PetscCall(MatSetValuesStencil(matrix, 1, &point, 1, next, &other, INSERT_VALUES));
            }
        }
    }
    PetscCall(MatAssemblyBegin(matrix, MAT_FINAL_ASSEMBLY));
    return MatAssemblyEnd(matrix, MAT_FINAL_ASSEMBLY);
}

int main(int count, char **arguments) {
    PetscCall(PetscInitialize(&count, &arguments, NULL, NULL));
    PetscCheck(count >= 3, PETSC_COMM_WORLD, PETSC_ERR_USER, "usage: heat WIDTH STEPS");
    PetscInt width = atoi(arguments[1]), steps = atoi(arguments[2]);

    DM grid;
    Mat matrix;
    Vec temperature, heated;
    KSP solver;
    PetscCall(DMDACreate2d(PETSC_COMM_WORLD, DM_BOUNDARY_NONE, DM_BOUNDARY_NONE, DMDA_STENCIL_STAR, width, width,
                           PETSC_DECIDE, PETSC_DECIDE, 1, 1, NULL, NULL, &grid));
    PetscCall(DMSetUp(grid));
    PetscCall(DMCreateMatrix(grid, &matrix));
    PetscCall(assemble(grid, matrix, width));
    PetscCall(DMCreateGlobalVector(grid, &temperature));
    PetscCall(VecDuplicate(temperature, &heated));
    PetscCall(KSPCreate(PETSC_COMM_WORLD, &solver));
    PetscCall(KSPSetOperators(solver, matrix, matrix));
    PetscCall(KSPSetFromOptions(solver));

    for (PetscInt step = 0; step < steps; step++) {
        PetscCall(VecCopy(temperature, heated));
        PetscCall(VecShift(heated, 1));
        PetscCall(KSPSolve(solver, heated, temperature));
    }

    PetscReal norm;
    PetscCall(VecNorm(temperature, NORM_2, &norm));
    PetscCall(PetscPrintf(PETSC_COMM_WORLD, "norm %.15g\n", (double)norm));
    PetscCall(KSPDestroy(&solver));
    PetscCall(VecDestroy(&heated));
    PetscCall(VecDestroy(&temperature));
    PetscCall(MatDestroy(&matrix));
    PetscCall(DMDestroy(&grid));
    return PetscFinalize();
}
