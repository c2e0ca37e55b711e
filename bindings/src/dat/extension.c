/* Takes the extension calls' va_list, which stable Rust cannot, and whose layout differs between processors. */

#include <netinet/in.h>
#include <stdarg.h>
#include <stdatomic.h>

#include <dat2/udat.h>
#include <dat2/dat_registry.h>

typedef DAT_RETURN handler(DAT_HANDLE, DAT_EXTENDED_OP, va_list *);

static handler *_Atomic installed;

static DAT_RETURN entry(DAT_HANDLE handle, DAT_EXTENDED_OP operation, va_list given)
{
    /* A parameter may be an array that has decayed, so only a copy has an address of the right type. */
    va_list arguments;
    va_copy(arguments, given);
    DAT_RETURN status = atomic_load_explicit(&installed, memory_order_relaxed)(handle, operation, &arguments);
    va_end(arguments);
    return status;
}

DAT_HANDLE_EXTENDEDOP_FUNC extension_entry(handler *to)
{
    installed = to;
    return entry;
}

int extension_int(va_list *arguments) { return va_arg(*arguments, int); }
DAT_UINT32 extension_unsigned(va_list *arguments) { return va_arg(*arguments, DAT_UINT32); }
DAT_UINT64 extension_word(va_list *arguments) { return va_arg(*arguments, DAT_UINT64); }
void *extension_pointer(va_list *arguments) { return va_arg(*arguments, void *); }
DAT_CONTEXT extension_context(va_list *arguments) { return va_arg(*arguments, DAT_CONTEXT); }
