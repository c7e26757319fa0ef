/* FMI 2.0 co-simulation, around the three functions of model.h. Nothing is shared between
   instances, and nothing is allocated in a step. */

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fmi2Functions.h"
#include "model.h"

/* Value references count the parameters, the inputs, the outputs, and then `trusted`. */
enum { FIRST_OUTPUT = PARAMETERS + INPUTS, TRUSTED = FIRST_OUTPUT + OUTPUTS, ORDERS = 4 };
typedef enum { INSTANTIATED, INITIALISING, STEPPING, ENDED } Mode;

/* All that fmi2GetFMUstate keeps. */
typedef struct {
    char guid[sizeof GUID];
    Mode mode;
    int is_current; /* whether the state and the results follow from the values */
    int has_warned[DOUBTS];
    double start, time;
    double parameters[PARAMETERS + 1], inputs[ORDERS * INPUTS];
    double state[STATE], results[OUTPUTS + DOUBTS];
} Snapshot;

typedef struct {
    Snapshot now;
    char *name;
    fmi2CallbackLogger logger;
    fmi2ComponentEnvironment environment;
    double fixed[FIXED], next[STATE], work[WORK];
} Instance;

static fmi2Status report(Instance *self, fmi2Status status, const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (self->logger) {
        const char *category = status == fmi2Warning ? "logStatusWarning" : "logStatusError";
        self->logger(self->environment, self->name, status, category, "%s", message);
    }
    return status;
}

static void begin(Instance *self, double *state) {
    model_begin(self->now.parameters, self->now.inputs, self->fixed, state, self->work);
}

/* Before the first step, the results follow every change of a parameter or an input. */
static void make_current(Instance *self) {
    Snapshot *now = &self->now;
    if (now->is_current) return;
    begin(self, now->state);
    model_read(self->fixed, now->state, now->results, self->work);
    now->is_current = 1;
}

static fmi2Status warn_of_doubts(Instance *self) {
    Snapshot *now = &self->now;
    fmi2Status status = fmi2OK;
    for (int i = 0; i < DOUBTS; i++) {
        if (now->results[OUTPUTS + i] == 0 || now->has_warned[i]) continue;
        now->has_warned[i] = 1;
        status = report(self, fmi2Warning, "Not trusted at time %g: %s", now->time, DOUBT[i]);
    }
    return status;
}

static fmi2Status no_such(fmi2Component c, size_t count, const char *what) {
    return count ? report(c, fmi2Error, "This FMU has no such %s.", what) : fmi2OK;
}

const char *fmi2GetTypesPlatform(void) { return fmi2TypesPlatform; }
const char *fmi2GetVersion(void) { return fmi2Version; }

fmi2Status fmi2Reset(fmi2Component c) {
    Snapshot *now = &((Instance *)c)->now;
    memset(now, 0, sizeof *now);
    strcpy(now->guid, GUID);
    now->start = now->time = START_TIME;
    for (int i = 0; i < PARAMETERS; i++) now->parameters[i] = VARIABLE[i].start;
    for (int i = 0; i < INPUTS; i++) now->inputs[i] = VARIABLE[PARAMETERS + i].start;
    return fmi2OK;
}

fmi2Component fmi2Instantiate(fmi2String name, fmi2Type type, fmi2String guid, fmi2String resources,
                              const fmi2CallbackFunctions *callbacks, fmi2Boolean visible,
                              fmi2Boolean logging) {
    Instance *self = calloc(1, sizeof *self);
    if (!name) name = "";
    if (!self || !(self->name = malloc(strlen(name) + 1))) {
        free(self);
        return NULL;
    }
    strcpy(self->name, name);
    if (callbacks) {
        self->logger = callbacks->logger;
        self->environment = callbacks->componentEnvironment;
    }
    if (type != fmi2CoSimulation) {
        report(self, fmi2Error, "This FMU is for co-simulation only.");
    } else if (!guid || strcmp(guid, GUID)) {
        report(self, fmi2Error, "The GUID is that of another export. Import the FMU again.");
    } else {
        fmi2Reset(self);
        return self;
    }
    fmi2FreeInstance(self);
    return NULL;
}

void fmi2FreeInstance(fmi2Component c) {
    if (c) free(((Instance *)c)->name);
    free(c);
}

fmi2Status fmi2SetupExperiment(fmi2Component c, fmi2Boolean has_tolerance, fmi2Real tolerance,
                               fmi2Real start, fmi2Boolean has_stop, fmi2Real stop) {
    Snapshot *now = &((Instance *)c)->now;
    if (now->mode > INITIALISING) return report(c, fmi2Error, "Reset it to start again.");
    if (!isfinite(start)) return report(c, fmi2Error, "The start time is %g.", start);
    now->start = now->time = start;
    return fmi2OK;
}

fmi2Status fmi2EnterInitializationMode(fmi2Component c) {
    Snapshot *now = &((Instance *)c)->now;
    if (now->mode != INSTANTIATED) return report(c, fmi2Error, "Reset it to start again.");
    now->mode = INITIALISING;
    return fmi2OK;
}

fmi2Status fmi2ExitInitializationMode(fmi2Component c) {
    Snapshot *now = &((Instance *)c)->now;
    if (now->mode != INITIALISING) return report(c, fmi2Error, "It is not being initialised.");
    make_current(c);
    now->mode = STEPPING;
    return warn_of_doubts(c);
}

fmi2Status fmi2Terminate(fmi2Component c) {
    ((Instance *)c)->now.mode = ENDED;
    return fmi2OK;
}

fmi2Status fmi2DoStep(fmi2Component c, fmi2Real time, fmi2Real step, fmi2Boolean is_final) {
    Instance *self = c;
    Snapshot *now = &self->now;
    /* Since the start: where the inputs were given, how far it has got, and where it is to end. */
    double times[3] = {now->time - now->start, now->time - now->start, time + step - now->start};
    if (now->mode != STEPPING) return report(c, fmi2Error, "Initialise it before a step.");
    if (!(step >= 0 && isfinite(step))) return report(c, fmi2Error, "The step is %g.", step);
    if (!(fabs(time - now->time) <= 1e-3 * step + 1e-9 * (fabs(now->time) + DURATION)))
        return report(c, fmi2Error, "The step starts at time %.15g, and the FMU is at %.15g.", time,
                      now->time);
    while (times[1] < times[2]) {
        double reached;
        model_step(self->fixed, now->state, now->inputs, times, self->next, &reached, self->work);
        if (isnan(reached)) {
            now->mode = ENDED;
            return report(c, fmi2Error, "No answer after time %g: %s", now->start + times[1],
                          FAILURE);
        }
        memcpy(now->state, self->next, sizeof now->state);
        times[1] = reached;
    }
    now->time = time + step;
    model_read(self->fixed, now->state, now->results, self->work);
    return warn_of_doubts(self);
}

fmi2Status fmi2GetReal(fmi2Component c, const fmi2ValueReference refs[], size_t count,
                       fmi2Real values[]) {
    Snapshot *now = &((Instance *)c)->now;
    for (size_t i = 0; i < count; i++) {
        if (refs[i] >= TRUSTED) return no_such(c, 1, "real variable");
        if (refs[i] >= FIRST_OUTPUT) {
            make_current(c);
            values[i] = now->results[refs[i] - FIRST_OUTPUT];
        } else if (refs[i] >= PARAMETERS) {
            values[i] = now->inputs[refs[i] - PARAMETERS];
        } else {
            values[i] = now->parameters[refs[i]];
        }
    }
    return fmi2OK;
}

fmi2Status fmi2GetBoolean(fmi2Component c, const fmi2ValueReference refs[], size_t count,
                          fmi2Boolean values[]) {
    for (size_t i = 0; i < count; i++) {
        if (refs[i] != TRUSTED) return no_such(c, 1, "boolean variable");
        make_current(c);
        values[i] = fmi2True;
        for (int j = 0; j < DOUBTS; j++)
            if (((Instance *)c)->now.results[OUTPUTS + j] != 0) values[i] = fmi2False;
    }
    return fmi2OK;
}

fmi2Status fmi2SetReal(fmi2Component c, const fmi2ValueReference refs[], size_t count,
                       const fmi2Real values[]) {
    Snapshot *now = &((Instance *)c)->now;
    for (size_t i = 0; i < count; i++) {
        if (refs[i] >= FIRST_OUTPUT) return no_such(c, 1, "parameter or input");
        const char *name = VARIABLE[refs[i]].name;
        double low = VARIABLE[refs[i]].low, high = VARIABLE[refs[i]].high, value = values[i];
        int is_input = refs[i] >= PARAMETERS;
        double *place = is_input ? now->inputs + (refs[i] - PARAMETERS) : now->parameters + refs[i];
        if (value == *place) continue;
        if (!isfinite(value))
            return report(c, fmi2Error, "%s is %g at time %g.", name, value, now->time);
        if (value < low - 1e-6 * fabs(low) || value > high + 1e-6 * fabs(high))
            return report(c, fmi2Error,
                          "%s = %g is outside the range that the model was trained on, %g to %g. "
                          "Are its units the problem's?", name, value, low, high);
        if (!is_input && now->mode > INITIALISING)
            return report(c, fmi2Error, "%s is fixed once the simulation has started.", name);
        *place = value;
        if (now->mode <= INITIALISING) now->is_current = 0;
    }
    return fmi2OK;
}

fmi2Status fmi2SetRealInputDerivatives(fmi2Component c, const fmi2ValueReference refs[],
                                       size_t count, const fmi2Integer orders[],
                                       const fmi2Real values[]) {
    Snapshot *now = &((Instance *)c)->now;
    for (size_t i = 0; i < count; i++) {
        if (refs[i] < PARAMETERS || refs[i] >= FIRST_OUTPUT) return no_such(c, 1, "input");
        if (orders[i] < 1 || orders[i] >= ORDERS)
            return report(c, fmi2Error, "It takes derivatives of order 1 to %d.", ORDERS - 1);
        if (!isfinite(values[i]))
            return report(c, fmi2Error, "A derivative of %s is %g at time %g.",
                          VARIABLE[refs[i]].name, values[i], now->time);
        now->inputs[orders[i] * INPUTS + refs[i] - PARAMETERS] = values[i];
    }
    return fmi2OK;
}

static fmi2Status copy_snapshot(fmi2Component c, const void *source, fmi2FMUstate *state) {
    if (!*state && !(*state = malloc(sizeof(Snapshot))))
        return report(c, fmi2Error, "There is no memory for the state.");
    memcpy(*state, source, sizeof(Snapshot));
    return fmi2OK;
}

fmi2Status fmi2GetFMUstate(fmi2Component c, fmi2FMUstate *state) {
    return copy_snapshot(c, &((Instance *)c)->now, state);
}

fmi2Status fmi2SetFMUstate(fmi2Component c, fmi2FMUstate state) {
    Instance *self = c;
    Snapshot *now = &self->now, *saved = state;
    if (!saved) return no_such(c, 1, "state");
    /* What follows from the parameters may be large, so it is found again and not kept. */
    int is_same = now->is_current &&
                  !memcmp(now->parameters, saved->parameters, sizeof now->parameters);
    *now = *saved;
    if (!is_same) begin(self, self->next);
    return fmi2OK;
}

fmi2Status fmi2FreeFMUstate(fmi2Component c, fmi2FMUstate *state) {
    if (state) {
        free(*state);
        *state = NULL;
    }
    return fmi2OK;
}

fmi2Status fmi2SerializedFMUstateSize(fmi2Component c, fmi2FMUstate state, size_t *size) {
    *size = sizeof(Snapshot);
    return fmi2OK;
}

fmi2Status fmi2SerializeFMUstate(fmi2Component c, fmi2FMUstate state, fmi2Byte bytes[],
                                 size_t size) {
    if (!state) return no_such(c, 1, "state");
    if (size < sizeof(Snapshot)) return report(c, fmi2Error, "The state needs more bytes.");
    memcpy(bytes, state, sizeof(Snapshot));
    return fmi2OK;
}

fmi2Status fmi2DeSerializeFMUstate(fmi2Component c, const fmi2Byte bytes[], size_t size,
                                   fmi2FMUstate *state) {
    if (size != sizeof(Snapshot) || memcmp(bytes, GUID, sizeof GUID))
        return report(c, fmi2Error, "These bytes are not a state of this FMU.");
    *state = NULL; /* importers need not have set it */
    return copy_snapshot(c, bytes, state);
}

/* The standard asks for these too. Warnings and errors are always logged, and nothing else is. */

fmi2Status fmi2SetDebugLogging(fmi2Component c, fmi2Boolean on, size_t n, const fmi2String k[]) {
    return fmi2OK;
}

#define NONE_OF(function, Value, what)                                                            \
    fmi2Status function(fmi2Component c, const fmi2ValueReference r[], size_t n, Value v[]) {     \
        return no_such(c, n, what);                                                               \
    }
NONE_OF(fmi2GetInteger, fmi2Integer, "integer variable")
NONE_OF(fmi2GetString, fmi2String, "string variable")
NONE_OF(fmi2SetInteger, const fmi2Integer, "integer variable")
NONE_OF(fmi2SetBoolean, const fmi2Boolean, "boolean input")
NONE_OF(fmi2SetString, const fmi2String, "string variable")

#define NO_STATUS(function, Value)                                                                \
    fmi2Status function(fmi2Component c, const fmi2StatusKind kind, Value *value) {               \
        return fmi2Discard;                                                                       \
    }
NO_STATUS(fmi2GetStatus, fmi2Status)
NO_STATUS(fmi2GetIntegerStatus, fmi2Integer)
NO_STATUS(fmi2GetBooleanStatus, fmi2Boolean)
NO_STATUS(fmi2GetStringStatus, fmi2String)
NO_STATUS(fmi2GetRealStatus, fmi2Real)

fmi2Status fmi2CancelStep(fmi2Component c) { return no_such(c, 1, "pending step"); }

fmi2Status fmi2GetRealOutputDerivatives(fmi2Component c, const fmi2ValueReference r[], size_t n,
                                        const fmi2Integer orders[], fmi2Real v[]) {
    return no_such(c, n, "derivative");
}

fmi2Status fmi2GetDirectionalDerivative(fmi2Component c, const fmi2ValueReference unknowns[],
                                        size_t n, const fmi2ValueReference knowns[], size_t m,
                                        const fmi2Real seeds[], fmi2Real v[]) {
    return no_such(c, n, "derivative");
}
